package coll

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// openGate is the Gate of a dry run.
type openGate struct{}

func (openGate) TakeSignal() bool { return true }
func (openGate) Open()            {}
func (openGate) Abandon(bool)     {}

// gpuCall makes up a rank's call for a dry run.
func (d *dryRun) gpuCall(e *Engine) *GPUCall {
	if d.wire == nil {
		d.wire = make([]byte, plan.GPURoom(d.Layout, d.Settings))
	}
	k := &GPUCall{Gate: openGate{}, Wire: d.wire, DirectWire: d.wire}
	if d.alloc {
		k.Places.Dst.Registration = 1
	}
	for range e.levels.lanes {
		k.DirectLanes = append(k.DirectLanes, e.NewLane(nil, nil))
	}
	return k
}

// gpuMethodName is MethodName for GPU memory.
func (p *Plan) gpuMethodName() string {
	switch w := p.Windows; {
	case w.Layout.Size() == 1:
		return "copy"
	case w.Path == plan.ThroughHost || w.Path == plan.ViaLanes && w.Layout.MostLocal == 1:
		return "host"
	case w.InPlace || w.Layout.MostLocal == 1:
		return "ipc"
	}
	return "ipc-staged"
}

// explainOnGPU rewrites the parts of an explanation that differ from the host's.
func (p *Plan) explainOnGPU(e *Explanation, in *Inputs, fallbacks []string) {
	whyHost := in.whyThroughHost(p.Signature)
	hasIPC := in.MostLocal > 1 && in.GPUs.WhyNoIPC == ""
	var names, reasons []string
	if hasIPC && (whyHost == "" || p.Windows == nil) {
		names, reasons = []string{"gpu"}, []string{"the ranks of a node map each other's GPU memory through CUDA IPC"}
	}
	switch {
	case p.Windows != nil && p.Windows.Path == plan.GPUDirect:
		names, reasons = append(names, "gpudirect"), append(reasons, fmt.Sprintf("the GPUs of %d nodes meet through GPUDirect RDMA", len(in.Nodes)))
	case whyHost != "":
		names, reasons = append(names, "host"), append(reasons, "the ranks meet through pinned host memory", whyHost)
	case in.Distributed():
		names, reasons = append(names, "host"), append(reasons, fmt.Sprintf("%d nodes meet through pinned host memory", len(in.Nodes)),
			"no GPUDirect RDMA: "+cmp.Or(in.GPUs.WhyNotDirect, "there is no data"))
	}
	e.Levels = Choice{cmp.Or(strings.Join(names, ", "), "none"), cmp.Or(strings.Join(slices.Concat(reasons, fallbacks), "; "), "there is one rank")}
	if p.Kind.Is(call.Pattern) {
		e.Method = gpuMessageMethod(hasIPC, in.Distributed())
	}

	layout := *in.Layout // whose groups are the ranks that share GPU memory
	layout.Nodes = slices.Clone(layout.Nodes)
	for i := range layout.Nodes {
		node := &layout.Nodes[i]
		node.Groups = nil
		for index := range node.Ranks {
			if node.Groups = append(node.Groups, []int{index}); hasIPC {
				node.Groups = [][]int{slices.Concat(node.Groups...)}
			}
		}
	}
	e.Layout = &layout
}

func (p *Plan) gpuMethod() Choice {
	w, c := p.Windows, Choice{Name: p.gpuMethodName()}
	switch {
	case c.Name == "copy":
		c.Why = "one rank only copies its input"
	case c.Name == "host":
		c.Why = fmt.Sprintf("each rank copies its whole buffer to the host, in %d window(s)", w.Len())
	case c.Name == "ipc":
		c.Why = "kernels read the ranks' own buffers, and write the result into them"
	case slices.Contains(w.MayRead, false):
		c.Why = fmt.Sprintf("the GPUs have no NVLink, and PCIe reads slowly, so they write to each other's staging buffers, in %d window(s)", w.Len())
	default:
		c.Why = fmt.Sprintf("the call is an Alltoall, or its buffers are not from Alloc or Register, so kernels work on staging buffers on the GPUs, in %d window(s)", w.Len())
	}
	if way, crosses := map[plan.Path]string{
		plan.ViaLanes: "pass through pinned memory, in a pipeline that overlaps kernels and network", plan.GPUDirect: "go from GPU to GPU with no copy on the host",
	}[w.Path]; crosses {
		_, bytes := w.Chunk(0, 0)
		c.Why += fmt.Sprintf("; %d chunk(s) of up to %d bytes %s", p.round.Chunks(), bytes, way)
	}
	return c
}

func gpuMessageMethod(hasIPC, isDistributed bool) Choice {
	const (
		throughIPC  = "the sender writes pieces to a staging buffer on the receiver's GPU"
		throughHost = "pieces pass through pinned memory at both ends"
	)
	switch {
	case !hasIPC:
		return Choice{"host", throughHost}
	case isDistributed:
		return Choice{"ipc-staged+host", throughIPC + "; between nodes, " + throughHost}
	}
	return Choice{"ipc-staged", throughIPC}
}
