package coll

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// This file plans the calls on GPU memory. Kernels take the place of the node's pipeline (plan.Windows),
// and between nodes the host's own rules choose. proxy.go has what the host does meanwhile.

// CheckOnGPU says why GPUs cannot make a call, or returns nil.
func CheckOnGPU(s call.Signature) error {
	switch t := s.Type; {
	case !s.Kind.Is(call.Pipelined|call.Blockwise) && s.Kind != call.AlltoallV && s.Kind != call.PingPong && s.Kind != call.SendRecv:
		return fmt.Errorf("%v does not run on GPU memory: use allreduce, reduce, bcast, allgather, reducescatter, "+
			"gather, scatter, alltoall, pingpong or sendrecv", s.Kind)
	case s.Kind.Reduces() && t != kernel.Int32 && t != kernel.Int64 && (t.IsInteger() || t.IsComplex()):
		return fmt.Errorf("GPUs do not reduce %v: use float32, float64, float16, bfloat16, int32 or int64", t)
	}
	return nil
}

// PlanOnGPU checks a collective whose buffers lie on a GPU, and plans it. Another call may be running meanwhile.
func (e *Engine) PlanOnGPU(a *call.Args) (*GPUCall, error) {
	size := e.inputs.Size()
	s, err := a.Signature(size, len(a.Dst), len(a.Src))
	if err := cmp.Or(err, CheckOnGPU(s), s.CheckOp()); err != nil {
		return nil, err
	}
	s.OnGPU = true
	k := &GPUCall{args: *a}
	if !s.Kind.Is(call.Varying) {
		k.Choose(s, s, &e.inputs)
		return k, s.CheckBuffers(e.rank, size, call.ExtentOf(a.Dst), call.ExtentOf(a.Src))
	}
	if err := a.Blocks(e.rank, make([][]byte, size), make([][]byte, size)); err != nil {
		return nil, err
	}
	k.args.DstCounts, k.args.SrcCounts = slices.Clone(a.DstCounts), slices.Clone(a.SrcCounts)
	s.Count = int64(max(slices.Max(a.DstCounts), slices.Max(a.SrcCounts)))
	k.Choose(s, s, &e.inputs)
	k.Windows.Sends, k.Windows.Receives = blocksOf(a.SrcCounts), blocksOf(a.DstCounts)
	return k, nil
}

func blocksOf(counts []int) (blocks []plan.Block) {
	start := 0
	for _, count := range counts {
		blocks, start = append(blocks, plan.Block{Start: start, Count: count}), start+count
	}
	return blocks
}

func (p *Plan) chooseOnGPU(in *Inputs) {
	s := p.Signature
	w := &plan.Windows{Signature: s, GPUs: in.GPUs, Layout: in.Layout, Room: plan.GPURoom(in.Layout, in.Settings), Wire: s.Type}
	switch whyHost := in.whyThroughHost(s); {
	case s.Kind.Is(call.Pattern):
		p.choosePattern(in)
		return
	case s.Count == 0 && !s.Kind.Is(call.Varying) || whyHost == "" && !in.Distributed():
		p.round.chooseBarrier(in)
		if w.InPlace = in.Size() == 1; s.Count > 0 {
			p.round.why = "nothing leaves the GPUs"
		}
		w.CutOnNode()
	case !s.Kind.Is(call.Pipelined):
		p.useRoute(in, &direct, nil)
		w.CutThroughHost()
	case whyHost != "":
		w.CutThroughHost()
		p.Choose(s, hostCall(w, 0), in) // for the words: the proxy plans each window
	default:
		p.chooseLanes(in, w)
	}
	p.Signature, p.Windows, p.run = s, w, (*Engine).proxy
}

// whyThroughHost says why the GPUs leave a call's sums to the host, if they do.
func (in *Inputs) whyThroughHost(s call.Signature) string {
	switch {
	case in.Size() == 1:
		return ""
	case in.GPUs.WhyNoIPC != "":
		return "no IPC: " + in.GPUs.WhyNoIPC
	case !s.Kind.Is(call.Pipelined) && in.Distributed():
		return "nothing is summed, and most blocks leave the node"
	case !s.Kind.Is(call.Pipelined):
		return ""
	}
	if forced := in.forced(s.Kind, s.Bytes(in.Size())); in.Settings.Linear || forced == inter.Linear || forced == byMulticast && in.Distributed() {
		return "a setting forces an algorithm that only the host has"
	}
	return ""
}

// hostCall is what the host does with one window.
func hostCall(w *plan.Windows, window int) call.Signature {
	s := w.Signature
	s.Count, s.OnGPU = int64(plan.Columns(window*w.Width, w.Width, int(s.Count))), false
	return s
}

// chooseLanes plans a call in which each node's sum crosses the network.
func (p *Plan) chooseLanes(in *Inputs, w *plan.Windows) {
	r, nodes, bytes := &p.round, len(in.Nodes), p.Bytes(in.Size())
	// The signatures are compared while the streams may still be busy, so no data can go with them.
	unhurried, settings := *in, *in.Settings
	unhurried.Settings, settings.Small = &settings, 0
	p.chooseOnHost(&unhurried)
	if r.Kind == call.Allreduce && bytes <= orElse(in.Settings.Small, in.smallAllreduceLimit()) && r.codec == nil && in.forced(r.Kind, bytes) == nil {
		r.algorithm, r.order, r.why = inter.RecursiveDoubling, nil, "the message is small, so the fewest rounds are fastest"
	}
	if w.Path = plan.ViaLanes; in.GPUs.WhyNotDirect == "" {
		w.Path = plan.GPUDirect
		r.sumOneAtATime()
	}
	// So that half floats are rounded once.
	r.Wide = r.Wide || r.Type.IsHalf() && r.Kind.Reduces() && r.Op.Rounds() && (in.MostLocal > 1 || w.Path == plan.GPUDirect) || r.needsWide(nodes, r.algorithm)
	if r.chooseReducers(in, nodes, false); r.Wide {
		w.Wire = kernel.Float32
	}
	// Each window takes a dozen entries of the stream's queue, so chunks are longer than the host's.
	chunk := max(networkChunk, divideUp(bytes, 2*in.Lanes)+plan.Word*p.Kind.Blocks(in.Size()))
	if r.algorithm == inter.Chain && nodes > 2 {
		chunk = max(4*minSlice, bytes/(4*nodes))
	}
	w.CutForLanes(chunk)
	r.Strided, r.Piece, r.Batch, w.Lag = false, w.Piece, 1, 1
	if w.Path == plan.GPUDirect {
		w.Sums = func(rank, window int) []plan.Move { return r.directSums(w, rank, window) }
		return
	}
	r.chooseBatch(in, w.Slots())
	w.Lag = min(w.Len(), w.Slots(), 2*r.Batch)
}

// WhyNoIPC says why the ranks of a layout must not try to map each other's GPU memory, if they must not.
func WhyNoIPC(l *plan.Layout, settings *config.Values) string {
	switch {
	case settings.Reproducible:
		return config.Reproducible + " is on, and only the host sums in its order"
	case l.MostLocal > 1 && !settings.GPUIPC:
		return config.GPUIPC + " is off"
	case l.MostLocal > plan.MaxEnds:
		return fmt.Sprintf("a node has %d ranks, and a kernel sums %d at most", l.MostLocal, plan.MaxEnds)
	}
	return ""
}
