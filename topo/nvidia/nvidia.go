// Package nvidia reads, through NVML, which NVIDIA GPUs a machine has and how they are connected.
//
// NVML's binding resolves its symbols on first use. So a program that imports this
// package must not be linked with `-z now`.
package nvidia

import (
	"errors"
	"fmt"
)

// ErrNoDriver says that the machine has no NVIDIA driver, or has not loaded it.
var ErrNoDriver = errors.New("there is no NVIDIA driver")

// A System is plain data about a machine's GPUs.
type System struct {
	Driver string `json:"driver"`
	// GPUs are all that the driver shows, whatever CUDA_VISIBLE_DEVICES says.
	GPUs []GPU `json:"gpus"`
}

// A GPU is one device.
type GPU struct {
	// Index is the number in nvidia-smi. CUDA numbers GPUs differently: match them by UUID.
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	Name  string `json:"name"`
	PCI   string `json:"pci"`
	// NUMA is the node that it is attached to, or topo.None.
	NUMA        int    `json:"numa"`
	MemoryBytes uint64 `json:"memory_bytes"`
	// Paths lead to each other GPU.
	Paths []Path `json:"paths"`
}

// A Path is how one GPU reaches another.
type Path struct {
	// To is the other's Index.
	To int `json:"to"`
	// NVLinks counts the links that join the two, directly or through NVSwitches.
	NVLinks  int  `json:"nvlinks"`
	NVSwitch bool `json:"nvswitch"`
	// PCIe is the furthest that PCIe traffic goes: board, switch, switches,
	// host-bridge, numa-node or system. It is empty if NVML does not tell.
	PCIe string `json:"pcie"`
	// PeerAccess says that the GPU can read and write the other's memory, as CUDA IPC needs.
	PeerAccess bool `json:"peer_access"`
}

// String describes the fastest way, in words.
func (p Path) String() (text string) {
	switch {
	case p.NVSwitch:
		text = fmt.Sprintf("%d NVLinks through NVSwitch", p.NVLinks)
	case p.NVLinks > 0:
		text = fmt.Sprintf("%d NVLink(s)", p.NVLinks)
	case p.PCIe != "":
		text = "PCIe (" + p.PCIe + ")"
	default:
		text = "an unknown path"
	}
	if !p.PeerAccess {
		text += ", without peer access"
	}
	return text
}

// Read describes this machine's GPUs. With no driver, its error is [ErrNoDriver].
func Read() (*System, error) { return readThisMachine() }
