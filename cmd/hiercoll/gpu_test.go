package main

import (
	"testing"

	"github.com/hiercoll/hiercoll/topo/nvidia"
)

func TestGPUsAreShownWithTheirPaths(t *testing.T) {
	m := machineWithGPUs{GPUs: []nvidia.GPU{{Name: "A100", PCI: "0000:07:00.0", NUMA: 1, MemoryBytes: 40 << 30, Paths: []nvidia.Path{
		{To: 1, NVLinks: 4, PeerAccess: true}, {To: 2, PCIe: "system"}, {To: 3, PCIe: "system"},
	}}}}
	want := `  GPU 0: A100, 40960 MiB, at 0000:07:00.0, on NUMA node 1
    to GPU 1: 4 NVLink(s)
    to GPU 2-3: PCIe (system), without peer access
`
	if got := m.gpuLines(); got != want {
		t.Errorf("got\n%s", got)
	}
}
