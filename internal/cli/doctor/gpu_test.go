package doctor

import (
	"testing"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/topo/nvidia"
)

func TestGPUsAreMatchedByUUID(t *testing.T) {
	near := func(to int) nvidia.Path { return nvidia.Path{To: to, NVLinks: 4, PeerAccess: true} }
	far := func(to int) nvidia.Path { return nvidia.Path{To: to, PCIe: "system"} }
	system := &nvidia.System{GPUs: []nvidia.GPU{
		{Index: 0, UUID: "a", Paths: []nvidia.Path{far(1), far(2)}},
		{Index: 1, UUID: "b", NUMA: 1, Paths: []nvidia.Path{far(0), near(2)}},
		{Index: 2, UUID: "c", NUMA: 1, Paths: []nvidia.Path{far(0), near(1)}},
	}}
	visible := []cuda.Device{{Name: "C", UUID: "c", Major: 8}, {Name: "B", UUID: "b", Major: 8}, {Name: "A", UUID: "a", Major: 8}}
	want := Finding{gpuCheck, OK, "GPU 0 is C on NUMA node 1; GPU 1 is B on NUMA node 1; 1 pair(s), such as 0-1, have 4 NVLink(s)", ""}
	if got := checkVisibleGPUs(visible[:2], system, config.Defaults()); got != want {
		t.Errorf("got %+v", got)
	}
	if got := checkVisibleGPUs(visible, system, config.Defaults()); got.Verdict != Warn {
		t.Errorf("a pair has no peer access, but got %+v", got)
	}
}
