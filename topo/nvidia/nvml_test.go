//go:build linux && cgo

package nvidia

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxa100"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// Where a mock GPU's NVLink may end, apart from at another GPU.
const (
	atSwitch = -1
	nowhere  = -2
)

// dgx completes the mock: each half of the GPUs is on a NUMA node, and each pair on a
// PCIe switch. link says where a GPU's link ends: at a GPU, atSwitch or nowhere.
func dgx(t *testing.T, link func(gpu, link int) int) (*dgxa100.Server, string) {
	server, sysfs := dgxa100.New(), t.TempDir()
	pciOf := func(gpu int) nvml.PciInfo { return nvml.PciInfo{Bus: uint32(0xA0 + gpu)} }
	for i, handle := range server.Devices {
		testkit.WriteFile(t, fmt.Sprintf("%s/bus/pci/devices/0000:a%d:00.0/numa_node", sysfs, i), fmt.Sprintln(i/4))
		d := handle.(*dgxa100.Device)
		d.GetPciInfoFunc = func() (nvml.PciInfo, nvml.Return) { return pciOf(i), nvml.SUCCESS }
		d.GetNvLinkStateFunc = func(l int) (nvml.EnableState, nvml.Return) {
			switch {
			case l >= 12:
				return nvml.FEATURE_ENABLED, nvml.ERROR_INVALID_ARGUMENT
			case link(i, l) == nowhere:
				return nvml.FEATURE_DISABLED, nvml.SUCCESS
			}
			return nvml.FEATURE_ENABLED, nvml.SUCCESS
		}
		d.GetNvLinkRemoteDeviceTypeFunc = func(l int) (nvml.IntNvLinkDeviceType, nvml.Return) {
			if link(i, l) == atSwitch {
				return nvml.NVLINK_DEVICE_TYPE_SWITCH, nvml.SUCCESS
			}
			return nvml.NVLINK_DEVICE_TYPE_GPU, nvml.SUCCESS
		}
		d.GetNvLinkRemotePciInfoFunc = func(l int) (nvml.PciInfo, nvml.Return) { return pciOf(link(i, l)), nvml.SUCCESS }
		d.GetTopologyCommonAncestorFunc = func(other nvml.Device) (nvml.GpuTopologyLevel, nvml.Return) {
			switch j := other.(*dgxa100.Device).Index; {
			case i/2 == j/2:
				return nvml.TOPOLOGY_SINGLE, nvml.SUCCESS
			case i/4 == j/4:
				return nvml.TOPOLOGY_NODE, nvml.SUCCESS
			}
			return nvml.TOPOLOGY_SYSTEM, nvml.SUCCESS
		}
		d.GetP2PStatusFunc = func(other nvml.Device, _ nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
			if link(i, 0) != atSwitch && i/4 != other.(*dgxa100.Device).Index/4 {
				return nvml.P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED, nvml.SUCCESS
			}
			return nvml.P2P_STATUS_OK, nvml.SUCCESS
		}
	}
	return server, sysfs
}

func mustRead(t *testing.T, server *dgxa100.Server, sysfs string) *System {
	s, err := read(server, sysfs)
	if err != nil || len(server.ShutdownCalls()) != 1 {
		t.Fatalf("%v, after %d calls of Shutdown", err, len(server.ShutdownCalls()))
	}
	return s
}

func TestBehindNVSwitches(t *testing.T) {
	server, sysfs := dgx(t, func(gpu, link int) int {
		if gpu == 7 && link == 3 {
			return nowhere
		}
		return atSwitch
	})
	s := mustRead(t, server, sysfs)
	g := s.GPUs[5]
	if len(s.GPUs) != 8 || s.Driver != "550.54.15" || g.NUMA != 1 || g.PCI != "0000:a5:00.0" || g.MemoryBytes != 40<<30 ||
		g.UUID != server.Devices[5].(*dgxa100.Device).UUID {
		t.Errorf("got %+v", s)
	}
	if g.Paths[0] != (Path{0, 12, true, "system", true}) || g.Paths[6] != (Path{7, 11, true, "numa-node", true}) {
		t.Errorf("got %#v", g.Paths)
	}
}

func TestBridgedPairsOnAnOldDriver(t *testing.T) {
	server, sysfs := dgx(t, func(gpu, link int) int {
		if link < 4 {
			return gpu ^ 1
		}
		return nowhere
	})
	server.LookupSymbolFunc = func(string) error { return errors.New("undefined symbol") }
	for _, d := range server.Devices {
		d.(*dgxa100.Device).GetNvLinkRemoteDeviceTypeFunc = nil // the mock then panics
	}
	got := fmt.Sprint(mustRead(t, server, sysfs).GPUs[0].Paths[:4])
	if want := "[4 NVLink(s) PCIe (numa-node) PCIe (numa-node) PCIe (system), without peer access]"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestAnotherJobsGPUsAreLeftOut(t *testing.T) {
	server, _ := dgx(t, func(int, int) int { return atSwitch })
	server.DeviceGetHandleByIndexFunc = func(index int) (nvml.Device, nvml.Return) {
		if index < 6 {
			return nil, nvml.ERROR_NO_PERMISSION
		}
		return server.Devices[index], nvml.SUCCESS
	}
	if gpus := mustRead(t, server, t.TempDir()).GPUs; len(gpus) != 2 || gpus[0].Index != 6 || gpus[0].Paths[0].To != 7 || gpus[0].NUMA != -1 {
		t.Errorf("got %+v", gpus)
	}
}

func TestFailures(t *testing.T) {
	for code, noDriver := range map[nvml.Return]bool{nvml.ERROR_LIBRARY_NOT_FOUND: true, nvml.ERROR_DRIVER_NOT_LOADED: true, nvml.ERROR_NO_PERMISSION: false} {
		server := dgxa100.New()
		server.InitFunc, server.ShutdownFunc = func() nvml.Return { return code }, nil
		if _, err := read(server, ""); err == nil || errors.Is(err, ErrNoDriver) != noDriver {
			t.Errorf("%v: got %v", code, err)
		}
	}
	server := dgxa100.New()
	server.DeviceGetHandleByIndexFunc = func(int) (nvml.Device, nvml.Return) { return nil, nvml.ERROR_GPU_IS_LOST }
	if _, err := read(server, ""); err == nil || !strings.Contains(err.Error(), "reading GPU 0") {
		t.Errorf("got %v", err)
	}
}

func TestThisMachine(t *testing.T) {
	s, err := Read()
	if err != nil && !errors.Is(err, ErrNoDriver) || err == nil && s.Driver == "" {
		t.Errorf("got %+v, %v", s, err)
	}
}
