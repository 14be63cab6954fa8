package coll

import (
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/shm"
)

// A call on GPU memory has two halves. The caller queues all its kernels on a stream (package gpu). The proxy, here,
// does all the waiting: it compares the signatures, drives the network, and opens the gates at which the stream stops.
// It never calls the driver, which may be blocked. So whatever becomes of the other ranks, it can let the stream go.

// A Gate is the proxy's side of a stream.
type Gate interface {
	// TakeSignal reports whether the stream has come to its next signal, and if so counts that one.
	TakeSignal() bool
	// Open lets the stream past its next hold.
	Open()
	// Abandon opens all gates for good, and has the kernels behind them skip their work.
	// Outputs then become NaN, but leavesDst spares that of a call which has not passed its first gate.
	Abandon(leavesDst bool)
}

// A GPUCall is one rank's part of a collective on GPU memory.
type GPUCall struct {
	Plan
	args call.Args

	Gate Gate
	// Wire is pinned memory. DirectWire takes its place under GPUDirect RDMA, with one of DirectLanes for each lane that the rank leads.
	Wire, DirectWire []byte
	DirectLanes      []*inter.Lane

	// Met, if not nil, is closed once the ranks agree on the call. The caller waits for that before it queues anything,
	// and may give the Places of its buffers. If the call then works in place, PeerPlaces has those of the node's ranks.
	Met        chan struct{}
	Places     plan.Places
	PeerPlaces []plan.Places
}

// SetGPUs lets the engine plan calls on GPU memory. All ranks call it at one point.
func (e *Engine) SetGPUs(gpus *plan.GPUs) { e.inputs.GPUs = gpus }

// RunProxy is the host's half of a call.
func (e *Engine) RunProxy(k *GPUCall) (err error) {
	e.last, e.gpuCall = &k.Plan, k
	e.levels.node.ShowPlaces(k.Places)
	if k.Kind.Is(call.Varying) {
		s := k.Signature
		s.Count = 0 // each rank has its own
		_, err = e.agreeOnBlocks(s, &k.args)
		e.forgetBlocks()
	}
	if err == nil {
		err = e.proxy(&k.Plan, nil, nil)
	}
	if e.gpuCall = nil; err != nil {
		f, _ := errors.AsType[*fault.Fault](err)
		k.Gate.Abandon(f != nil && f.Kind == fault.Mismatch && !f.IsOfMessage)
	}
	return err
}

// A proxy is a call in progress.
type proxy struct {
	*Engine
	*plan.Windows
	call  *GPUCall
	round *round
	node  *shm.Node

	gates    uint32 // that the stream has reached
	gathered int    // windows
	err      error  // of a lane, found by hasCrossed
}

// proxy is the method of every call on GPU memory.
func (e *Engine) proxy(p *Plan, _, _ []byte) error {
	x := &proxy{Engine: e, Windows: p.Windows, call: e.gpuCall, round: &p.round, node: e.levels.node}
	if !p.Kind.Is(call.Varying) {
		if err := e.RunStep(p.Signature, call.Signature{Kind: call.Barrier}, nil, nil); err != nil {
			return err
		}
	}
	if x.MayBeInPlace(x.Layout.NodeOf[e.rank]) && x.call.Places != (plan.Places{}) {
		if all := x.node.Places(); e.meter.Dry || !slices.Contains(all, plan.Places{}) {
			x.call.PeerPlaces = all
			x.WorkInPlace()
		}
	}
	if p.round.inPlace = x.InPlace; x.call.Met != nil {
		close(x.call.Met)
	}
	return x.takeTurns()
}

// takeTurns mirrors gpu.Node.Queue: see plan.Windows.
func (x *proxy) takeTurns() (err error) {
	x.startLanes()
	for turn := 0; err == nil && turn < x.Turns(); turn++ {
		err = x.takeTurn(turn)
	}
	if err == nil {
		x.node.ReachGate(shm.AllGates)
	} else if x.sharesBuffers() {
		x.node.FenceGPUs(x.call.Gate.TakeSignal)
	}
	return err
}

func (x *proxy) takeTurn(turn int) error {
	// The first gate: the node's inputs are ready, and the window to deliver has crossed.
	if err := x.reachGate(); err != nil {
		return err
	}
	if err := x.await(func() bool { return x.allHaveReached() && x.hasCrossed(turn-x.Lag) && x.access(true) }); err != nil {
		return err
	}
	x.call.Gate.Open()

	// The second: all workers have written their outputs, and this rank's chunks may cross.
	if err := x.reachGate(); err != nil {
		return err
	}
	x.phases.Mark(trace.Reduce, true)
	x.gathered = turn + 1
	if err := x.await(x.allHaveReached); err != nil {
		return err
	}
	x.call.Gate.Open()

	x.countSums(turn)
	switch {
	case x.meter.Dry && x.waiter.Monitor.Check() != nil:
		return errTooLong
	case turn >= x.Len():
	case x.Path == plan.ThroughHost:
		return x.crossOnHost(turn)
	case x.Path == plan.GPUDirect:
		defer x.phases.Mark(trace.Network, true)
		return x.crossDirectly(turn)
	}
	return nil
}

// reachGate waits for this rank's stream, and tells the node.
func (x *proxy) reachGate() error {
	if err := x.await(x.hasSignalled); err != nil {
		return err
	}
	if !x.access(false) { // the notice of that failure ends the wait
		return x.await(func() bool { return false })
	}
	x.gates++
	x.node.ReachGate(x.gates)
	return nil
}

func (x *proxy) hasSignalled() bool {
	if x.call.Gate.TakeSignal() {
		return true
	}
	x.waiter.OnDevice()
	return false
}

func (x *proxy) allHaveReached() bool {
	return x.Path == plan.ThroughHost || x.node.AllHaveReached(x.gates)
}

func (x *proxy) sharesBuffers() bool { return x.InPlace && len(x.node.Ranks) > 1 }

// access says whether kernels are about to run, and reports whether the peers' buffers are still theirs to use.
func (x *proxy) access(isAccessing bool) bool {
	if !x.sharesBuffers() {
		return true
	}
	isIntact := x.node.SetAccessing(isAccessing)
	if !isIntact {
		x.node.SetAccessing(false)
	}
	return isIntact
}

// await keeps the lanes going until a condition holds.
func (x *proxy) await(holds func() bool) error {
	x.waiter.Moved()
	for !holds() {
		moved := false
		for i := 0; x.Path == plan.ViaLanes && i < len(x.levels.lanes); i++ {
			advanced, err := x.levels.lanes[i].Advance(x.waiter)
			if err != nil {
				return err
			}
			moved = x.phases.Mark(trace.Network, advanced) || moved
		}
		if x.err != nil {
			return x.err
		} else if err := x.waiter.Turn(moved); err != nil {
			return err
		}
	}
	x.waiter.Moved()
	return nil
}

// A gpuLane is the inter.Source of a lane's chunks, one in each window.
type gpuLane struct {
	*proxy
	index int
}

func (l gpuLane) Chunk(window int) inter.Chunk {
	start, length := l.Windows.Chunk(window, l.index)
	return inter.Chunk{Problem: chunkProblem(l.Windows, l.rank, window, l.index), Buffer: l.call.Wire[start:][:length]}
}

func (l gpuLane) IsReady(window int) bool { return window < l.gathered }

func (x *proxy) startLanes() {
	r := x.round
	for i := 0; x.Path == plan.ViaLanes && i < len(x.levels.lanes); i++ {
		lane := &x.levels.lanes[i]
		lane.Begin(inter.Task{Algorithm: r.algorithm, Order: r.order, Reducer: &r.Network, Codec: r.codec, Batch: r.Batch,
			Source: gpuLane{x, lane.index}, Chunks: (r.Chunks() - lane.index + x.Layout.Lanes - 1) / x.Layout.Lanes})
	}
}

// hasCrossed reports whether this rank's lanes have finished with a window.
func (x *proxy) hasCrossed(window int) bool {
	for i := 0; x.Path == plan.ViaLanes && window >= 0 && i < len(x.levels.lanes); i++ {
		lane, isHeld := &x.levels.lanes[i], false
		if lane.Busy() && lane.Done() <= window {
			return false
		}
		start, length := x.Chunk(window, lane.index)
		if isHeld, x.err = lane.Holds(x.waiter, x.call.Wire[start:][:length], true); isHeld || x.err != nil {
			return false
		}
	}
	return true
}

// crossOnHost does all that a window needs, once each rank has its own part on the wire.
func (x *proxy) crossOnHost(window int) error {
	wire, size := x.call.Wire, x.Layout.Size()
	if x.Kind.Is(call.Pipelined) {
		s := hostCall(x.Windows, window)
		dst, src := s.Lengths(size)
		return x.RunStep(x.Signature, s, wire[x.HostWire(false):][:dst], wire[x.HostWire(true):][:src])
	}
	block := func(peer int, sends bool) []byte {
		if !x.Uses(x.rank, sends) || !x.Uses(peer, !sends) {
			return nil
		}
		start, length := x.HostBlock(window, peer, sends)
		return wire[start:][:length]
	}
	x.meter.Copy(block(x.rank, false), block(x.rank, true))
	for distance := 1; distance < size; distance++ {
		from, to := x.after(size-distance), x.after(distance)
		x.recv(from, block(from, false))
		x.send(to, block(to, true))
	}
	return x.flush()
}

// countSums adds the work of this rank's kernels to its Cost.
func (x *proxy) countSums(window int) {
	if x.meter.Dry {
		x.meter.Pretended += int64(len(x.node.Ranks) * x.Layout.Lanes)
	}
	if !x.Kind.Reduces() {
		return
	}
	for _, m := range x.Gather(x.rank, window) {
		if m.Worker == x.rank {
			x.meter.Operations += int64((len(m.Srcs) - 1) * m.Rows * m.Columns)
		}
	}
}
