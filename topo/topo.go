// Package topo reads what a machine has: its CPUs, which of them share a core,
// a cache, memory or a package, and where its network devices are attached.
package topo

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// None stands for a level that the machine lacks, or does not tell.
const None = -1

// A Machine is plain data about one machine.
type Machine struct {
	// CPUs are the online CPUs, in order of ID.
	CPUs []CPU `json:"cpus"`
	// Allowed are the IDs of the CPUs that this process may use.
	Allowed []int `json:"allowed"`
	// NUMANodes are the kernel's IDs of all NUMA nodes, those without CPUs too.
	NUMANodes []int `json:"numa_nodes"`
	// NICs are the network interfaces, without loopback.
	NICs []Device `json:"nics"`
	// RDMA are the InfiniBand and RoCE devices.
	RDMA []Device `json:"rdma"`
	// Ports are the ports of those devices.
	Ports []Port `json:"rdma_ports"`
}

// A CPU is one hardware thread. CPUs with equal numbers in a field are in the
// same group, machine-wide. ID and NUMA are the kernel's numbers; the others
// count from 0 in order of CPU.
type CPU struct {
	ID      int `json:"id"`
	Core    int `json:"core"`
	L3      int `json:"l3"`
	NUMA    int `json:"numa"`
	Package int `json:"package"`
}

// A Device is a network device and the NUMA node that it is attached to.
type Device struct {
	Name string `json:"name"`
	NUMA int    `json:"numa"`
}

// Read describes the machine whose sysfs is at root/sys, or at root itself. The
// root "/" is this machine; any other is taken for a recording.
func Read(root string) (*Machine, error) {
	fs := sysfs(filepath.Join(root, "sys"))
	if _, err := os.Stat(fs.path(cpuDir)); err != nil {
		fs = sysfs(root)
	}
	m := &Machine{NICs: fs.devices("class/net"), RDMA: fs.devices(rdmaDir)}
	m.Ports = fs.ports(m.RDMA)
	m.CPUs, m.NUMANodes = fs.cpus()
	if len(m.CPUs) == 0 {
		return nil, fmt.Errorf("topo: no CPUs in %s: give a directory that holds sys/%s", root, cpuDir)
	}
	m.NICs = slices.DeleteFunc(m.NICs, func(d Device) bool { return d.Name == "lo" })

	allowed := fs.recordedCpuset()
	if fs.path() == "/sys" {
		var err error
		if allowed, err = sys.Affinity(); err != nil {
			return nil, fmt.Errorf("topo: %w", err)
		}
	}
	for _, cpu := range m.CPUs {
		if allowed == nil || contains(allowed, cpu.ID) {
			m.Allowed = append(m.Allowed, cpu.ID)
		}
	}
	return m, nil
}

func contains(sorted []int, x int) bool {
	_, found := slices.BinarySearch(sorted, x)
	return found
}
