//go:build linux && cgo

package nvidia

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/hiercoll/hiercoll/topo"
)

// reading guards go-nvml's own variables, which it sets on loading the library.
var reading sync.Mutex

func readThisMachine() (*System, error) {
	reading.Lock()
	defer reading.Unlock()
	return read(nvml.New(), "/sys")
}

func read(lib nvml.Interface, sysfs string) (*System, error) {
	// After a failed Init any call may end the process, Shutdown too.
	switch code := lib.Init(); code {
	case nvml.SUCCESS:
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return nil, fmt.Errorf("%w: libnvidia-ml.so.1 cannot be loaded", ErrNoDriver)
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return nil, fmt.Errorf("%w: its kernel module is not loaded", ErrNoDriver)
	default:
		return nil, check("starting", code)
	}
	defer func() { _ = lib.Shutdown() }() // what was read stands

	driver, code := lib.SystemGetDriverVersion()
	count, countCode := lib.DeviceGetCount()
	if err := cmp.Or(check("reading the version", code), check("counting GPUs", countCode)); err != nil {
		return nil, err
	}
	var devices []device
	for index := range count {
		handle, code := lib.DeviceGetHandleByIndex(index)
		if code == nvml.ERROR_NO_PERMISSION { // a cgroup gives it to another job
			continue
		}
		d := device{Device: handle, gpu: GPU{Index: index, Paths: []Path{}}}
		if code == nvml.SUCCESS {
			code = d.describe(sysfs)
		}
		if err := check(fmt.Sprint("reading GPU ", index), code); err != nil {
			return nil, err
		}
		d.followLinks(lib)
		devices = append(devices, d)
	}
	s := &System{Driver: driver, GPUs: []GPU{}}
	for _, d := range devices {
		for _, other := range devices {
			if other.gpu.Index != d.gpu.Index {
				d.gpu.Paths = append(d.gpu.Paths, d.pathTo(other))
			}
		}
		s.GPUs = append(s.GPUs, d.gpu)
	}
	return s, nil
}

// check turns a code into an error at once, since its text comes from the library, which Shutdown unloads.
func check(doing string, code nvml.Return) error {
	if code == nvml.SUCCESS {
		return nil
	}
	return fmt.Errorf("NVML failed in %s: %s; see what nvidia-smi says", doing, code.String())
}

type device struct {
	nvml.Device
	gpu      GPU
	links    map[string]int // by the PCI address of the far end
	switched int            // the links that end at an NVSwitch
}

func (d *device) describe(sysfs string) nvml.Return {
	name, nameCode := d.GetName()
	uuid, uuidCode := d.GetUUID()
	d.gpu.Name, d.gpu.UUID, d.gpu.NUMA = name, uuid, topo.None
	// Some GPUs are on no PCI bus, and MIG may hide the memory.
	if memory, code := d.GetMemoryInfo(); code == nvml.SUCCESS {
		d.gpu.MemoryBytes = memory.Total
	}
	if pci, code := d.GetPciInfo(); code == nvml.SUCCESS {
		d.gpu.PCI = address(pci)
		text, _ := os.ReadFile(filepath.Join(sysfs, "bus/pci/devices", d.gpu.PCI, "numa_node")) // then it is not a number
		if numa, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
			d.gpu.NUMA = numa
		}
	}
	return cmp.Or(nameCode, uuidCode)
}

// address is as sysfs writes it. NVML's own text has a longer domain.
func address(pci nvml.PciInfo) string {
	return fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
}

func (d *device) followLinks(lib nvml.Interface) {
	// Calling a function that an older library lacks would end the process.
	tellsType := lib.Extensions().LookupSymbol("nvmlDeviceGetNvLinkRemoteDeviceType") == nil
	d.links = map[string]int{}
	for link := range nvml.NVLINK_MAX_LINKS {
		if state, code := d.GetNvLinkState(link); code != nvml.SUCCESS || state != nvml.FEATURE_ENABLED {
			continue
		}
		if tellsType {
			if kind, code := d.GetNvLinkRemoteDeviceType(link); code == nvml.SUCCESS && kind == nvml.NVLINK_DEVICE_TYPE_SWITCH {
				d.switched++
				continue
			}
		}
		if pci, code := d.GetNvLinkRemotePciInfo(link); code == nvml.SUCCESS {
			d.links[address(pci)]++
		}
	}
}

var pcieLevels = map[nvml.GpuTopologyLevel]string{
	nvml.TOPOLOGY_INTERNAL: "board", nvml.TOPOLOGY_SINGLE: "switch", nvml.TOPOLOGY_MULTIPLE: "switches",
	nvml.TOPOLOGY_HOSTBRIDGE: "host-bridge", nvml.TOPOLOGY_NODE: "numa-node", nvml.TOPOLOGY_SYSTEM: "system",
}

func (d *device) pathTo(other device) Path {
	switched := min(d.switched, other.switched)
	p := Path{To: other.gpu.Index, NVLinks: d.links[other.gpu.PCI] + switched, NVSwitch: switched > 0, PeerAccess: true}
	if level, code := d.GetTopologyCommonAncestor(other.Device); code == nvml.SUCCESS {
		p.PCIe = pcieLevels[level]
	}
	for _, ability := range []nvml.GpuP2PCapsIndex{nvml.P2P_CAPS_INDEX_READ, nvml.P2P_CAPS_INDEX_WRITE} {
		status, code := d.GetP2PStatus(other.Device, ability)
		p.PeerAccess = p.PeerAccess && code == nvml.SUCCESS && status == nvml.P2P_STATUS_OK
	}
	return p
}
