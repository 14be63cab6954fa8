package transport

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/hiercoll/hiercoll/inter/verbs"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/topo"
)

// nearestToGPU returns the port that shares the most PCIe bridges with the GPU of a PCI address. Successive turns
// spread over those equally near. One that shares no switch with it is an error, unless any distance will do.
func nearestToGPU(sysfs string, ports []verbs.Port, gpu string, turn int, anyDistance bool) (verbs.Port, error) {
	toGPU := topo.PCIPath(filepath.Join(sysfs, "bus/pci/devices", gpu))
	shared := func(p verbs.Port) (n int) {
		toPort := topo.PCIPath(filepath.Join(sysfs, "class/infiniband", p.Device, "device"))
		for n < min(len(toGPU), len(toPort)) && toGPU[n] == toPort[n] {
			n++
		}
		return n
	}
	most := shared(slices.MaxFunc(ports, func(a, b verbs.Port) int { return shared(a) - shared(b) }))
	// Devices that share only their host bridge talk through the processor, which reads slowly and may forbid it.
	if most < 2 && !anyDistance {
		return verbs.Port{}, fmt.Errorf("no RDMA port is behind one PCIe switch with the GPU at %s; %s=force tries the nearest", gpu, config.GPUDirect)
	}
	near := slices.DeleteFunc(slices.Clone(ports), func(p verbs.Port) bool { return shared(p) < most })
	return near[turn%len(near)], nil
}
