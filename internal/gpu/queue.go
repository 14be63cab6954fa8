package gpu

import (
	"cmp"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// A Call is one rank's part of a collective.
type Call struct {
	*plan.Windows
	Dst, Src Span
	// Places are those of the node's ranks, if the call works in place.
	Places []plan.Places
	Gate   *Gate
	Stream cuda.Stream
	// Capture is what CheckStream has said. A captured call needs a Gate from NewReplayGate.
	Capture uint64
}

// A callQueue queues a Call.
type callQueue struct {
	queue
	call Call
}

// Queue puts a whole call on its stream, after the collective before it: see plan.Windows. The call's proxy must have been started.
//
// A hold waits only for work that comes before it, here and on the other ranks. So the call
// ends even if the stream shares a hardware queue, or the driver blocks in the middle of this function.
func (n *Node) Queue(k Call) error {
	q := &callQueue{queue{Node: n, gate: k.Gate, stream: k.Stream, flushes: k.Path == plan.GPUDirect && !n.RDMA.Ordered}, k}
	if k.Capture == n.lastCapture { // the program orders its graphs itself
		q.err = n.Driver.WaitFor(k.Stream, n.lastCall)
	}
	firstHold := k.Gate.holds.Load() + 1
	for turn := 0; q.err == nil && turn < k.Turns(); turn++ {
		q.takeTurn(turn)
	}
	if !k.Uses(n.rank, false) {
		k.Dst.Count = 0
	}
	q.poison(firstHold, k.Dst)
	if q.err == nil && k.Capture != 0 {
		q.err = n.Driver.WriteValue(k.Stream, k.Gate.address(openedOffset), 0) // for the next replay
	}
	if q.err == nil {
		n.lastCapture = cmp.Or(k.Capture, n.lastCapture)
		q.err = n.Driver.Record(n.lastCall, k.Stream)
	}
	return q.end()
}

func (q *callQueue) takeTurn(turn int) {
	k := &q.call
	gather, deliver := k.Gather(q.rank, turn), k.Deliver(q.rank, turn-min(k.Lag, k.Len()))
	q.stage(gather)
	q.signal()
	q.hold()
	q.work(deliver) // first, since it frees the slots that gather fills
	q.work(gather)
	q.signal()
	q.hold()
	q.unstage(deliver)
	q.unstage(gather)
	if k.Sums != nil {
		for _, sum := range k.Sums(q.rank, turn) {
			q.hold()
			q.work([]plan.Move{sum})
			q.signal()
		}
	}
}

// stage writes this rank's inputs to the workers that will read them.
func (q *callQueue) stage(moves []plan.Move) {
	for _, m := range moves {
		for _, src := range m.Srcs {
			if src.Rank == q.rank && m.IsRemote(src) && !q.call.InPlace {
				q.copyRows(m, q.staged(m.Worker, src, true), q.inBuffer(src, true))
			}
		}
	}
}

// unstage copies what workers have written for this rank to its output.
func (q *callQueue) unstage(moves []plan.Move) {
	for _, m := range moves {
		for _, dst := range m.Dsts {
			if dst.Rank == q.rank && m.IsRemote(dst) && !q.call.InPlace {
				q.copyRows(m, q.inBuffer(dst, false), q.staged(q.rank, dst, false))
			}
		}
	}
}

func (q *callQueue) copyRows(m plan.Move, dst, src gpukernel.Buffer) {
	q.combine(gpukernel.Combination{Dsts: []gpukernel.Buffer{dst}, Srcs: []gpukernel.Buffer{src}, Rows: m.Rows, Columns: m.Columns, In: q.call.Type, Out: q.call.Type})
}

// work queues the moves of which this rank is the worker.
func (q *callQueue) work(moves []plan.Move) {
	k := &q.call
	for _, m := range moves {
		if m.Worker != q.rank {
			continue
		}
		c := gpukernel.Combination{Rows: m.Rows, Columns: m.Columns, Op: k.Op, In: k.Type, Out: k.Type}
		for _, src := range m.Srcs {
			c.Srcs = append(c.Srcs, q.find(m, src, true))
		}
		for _, dst := range m.Dsts {
			c.Dsts = append(c.Dsts, q.find(m, dst, false))
		}
		if m.Srcs[0].Rank == plan.OnWire {
			c.In, c.IsOnHost = k.Wire, k.Path != plan.GPUDirect
		}
		if m.Dsts[0].Rank == plan.OnWire {
			c.Out, c.IsOnHost = k.Wire, k.Path != plan.GPUDirect
		} else if k.Op == kernel.Avg && k.Path != plan.ThroughHost {
			c.Divisor = k.Layout.Size()
		}
		q.combine(c)
	}
}

// find returns where the worker of a move has one of its ends.
func (q *callQueue) find(m plan.Move, e plan.End, isSrc bool) gpukernel.Buffer {
	switch k := &q.call; {
	case e.Rank == plan.OnWire && k.Path == plan.GPUDirect:
		return gpukernel.Buffer{Start: addressOf(q.DirectWire).Plus(e.Start), Stride: e.Stride}
	case e.Rank == plan.OnWire:
		return gpukernel.Buffer{Start: addressOf(q.Wire).Plus(e.Start), Stride: e.Stride}
	case e.Rank == q.rank || k.InPlace:
		return q.inBuffer(e, isSrc)
	case isSrc:
		return q.staged(m.Worker, e, true)
	}
	return q.staged(e.Rank, e, false)
}

// inBuffer returns an end's rows in its rank's own input or output.
func (q *callQueue) inBuffer(e plan.End, isSrc bool) gpukernel.Buffer {
	start := q.call.Dst.Start
	if isSrc {
		start = q.call.Src.Start
	}
	if e.Rank != q.rank {
		peer := q.peers.Load().byRank[e.Rank]
		place := q.call.Places[peer.index].Dst
		if isSrc {
			place = q.call.Places[peer.index].Src
		}
		start = peer.regions[place.Registration] + cuda.Ptr(place.Offset)
	}
	return gpukernel.Buffer{Start: start.Plus(e.Start), Stride: e.Stride}
}

// staged returns an end's rows in the staging buffer of a rank.
func (q *callQueue) staged(rank int, e plan.End, isSrc bool) gpukernel.Buffer {
	area := stagedOutputs
	if isSrc {
		area = stagedInputs
	}
	return gpukernel.Buffer{Start: q.stagingOf(rank, area).Plus(e.Staged), Stride: q.call.StagedStride()}
}

// NewReplayGate returns the gate of a call that a graph will replay. Its counts start again in each replay.
func (n *Node) NewReplayGate() (*Gate, error) {
	if n.HostWaits {
		return nil, n.invalid("the stream is being captured, and this driver's streams cannot wait for the host: make the call outside the capture")
	}
	gates, err := n.newGates(1, n.Gate.verdict.OnDevice)
	if err != nil {
		return nil, err
	}
	return gates[0], nil
}

// BeginsReplay reports whether a replay has reached the gate's first signal. If so, the gate is ready for its proxy.
func (g *Gate) BeginsReplay() bool {
	if g.flags.signalled.Load() != 1 {
		return false
	}
	g.taken, g.opened = 0, 0
	return true
}
