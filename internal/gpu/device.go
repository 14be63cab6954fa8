package gpu

import (
	"fmt"
	"os"
	"sync"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
)

// A device is a GPU with the kernels loaded. Like the CUDA runtime's own state it
// lasts as long as the process, since the program's streams may still hold its kernels.
type device struct {
	cuda.Device
	Ordinal int
	Driver  cuda.Driver
	context cuda.Context
	kernels *gpukernel.Kernels
}

// LoadDriver is a variable so that tests can wrap the driver, and make it skip some calls.
var LoadDriver = cuda.Load

var devices = struct {
	sync.Mutex
	byOrdinal map[int]*device
}{byOrdinal: map[int]*device{}}

// openDevice opens a GPU for a rank.
func openDevice(ordinal, rank int) (*device, error) {
	devices.Lock()
	defer devices.Unlock()
	if d, open := devices.byOrdinal[ordinal]; open {
		return d, nil
	}
	driver, visible, err := visibleDevices()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(visible) {
		return nil, fault.New(fault.Invalid, rank, "there is no GPU %d: this rank sees %d%s; use 0 to %d, or PickDevice",
			ordinal, len(visible), visibility(), len(visible)-1)
	}
	d := &device{Device: visible[ordinal], Ordinal: ordinal, Driver: driver}
	if !usable(d.Device) {
		return nil, fmt.Errorf("GPU %d (%s) has compute capability %d.%d: use one with %d.0 or later and unified addressing",
			ordinal, d.Name, d.Major, d.Minor, gpukernel.MinCapability)
	}
	if d.context, err = driver.PrimaryContext(ordinal); err != nil {
		return nil, err
	}
	err = d.Within(func() (err error) {
		d.kernels, err = gpukernel.Load(driver, d.Device)
		return err
	})
	if err != nil {
		return nil, err
	}
	devices.byOrdinal[ordinal] = d
	return d, nil
}

func usable(d cuda.Device) bool { return d.Major >= gpukernel.MinCapability && d.Unified }

// visibleDevices are in the driver's order, which follows CUDA_VISIBLE_DEVICES.
func visibleDevices() (cuda.Driver, []cuda.Device, error) {
	driver, err := LoadDriver()
	if err != nil {
		return nil, nil, fmt.Errorf("%w%s", err, visibility())
	}
	visible, err := driver.Devices()
	if err == nil && len(visible) == 0 {
		err = fmt.Errorf("%s sees no GPU%s: check nvidia-smi", cuda.Library, visibility())
	}
	return driver, visible, err
}

func visibility() string {
	if value, isSet := os.LookupEnv("CUDA_VISIBLE_DEVICES"); isSet {
		return fmt.Sprintf(" (CUDA_VISIBLE_DEVICES is %.200q)", value)
	}
	return ""
}

// Within runs body with the GPU's context current. Its calls to the driver do not spoil a capture of the program's.
func (d *device) Within(body func() error) error {
	return cuda.Within(d.Driver, d.context, func() error {
		defer d.Driver.IgnoreCaptures()()
		return body()
	})
}
