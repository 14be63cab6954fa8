// Package coll has the collectives: for each, one file that shows how its method is chosen and
// what each method does. Start with allreduce.go.
//
// [Plan.Choose] is the planner. It is a pure function of the call and of facts that all ranks
// agreed on at start-up, so all ranks choose alike. An [Engine] runs the plan on one rank.
// [Explain] runs the same code without touching data, and counts what it would cost.
package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/shm"
)

// Inputs are all that a plan depends on, apart from the call.
type Inputs struct {
	*plan.Layout
	Settings *config.Values
	// Registered says that the lanes' transport must copy whatever does not lie in the segment.
	Registered bool
	// Link is that between the hosts, if the lanes use TCP.
	Link plan.Link
	// MulticastFailed says that a setting asks for multicast, and the communicator does without.
	MulticastFailed bool
	// GPUs is nil until the ranks have connected theirs.
	GPUs *plan.GPUs
}

// A Plan is how one call runs.
type Plan struct {
	call.Signature
	// run is the method.
	run method
	// round is the method's signature exchange, with the data that moves in it or in the pipeline after it.
	round round
	// route describes a method whose data moves after its round. It is nil for the others.
	route *route
	// padded is what run does, with varying counts, once it has padded the blocks to one length.
	padded method
	// Windows is nil unless the call is a collective on GPU memory.
	Windows *plan.Windows
}

// A method is one way to run a collective. A buffer that the rank does not use is nil.
type method func(e *Engine, p *Plan, dst, src []byte) error

// A round is a plan.Round with its step between nodes.
type round struct {
	plan.Round
	algorithm  *inter.Algorithm // nil if nothing leaves the node
	why        string
	order      *inter.Algorithm // see inter.Task
	codec      *kernel.Codec    // nil unless the round is compressed
	sendsEarly bool             // see Engine.sendEarly
	gathersTo  int              // the only rank that needs the blocks of a piggybacked Allgather, or else -1
	exchange   shm.Exchange
	isPrepared bool // the exchange is filled in, and the pages of the segment that the round needs are reserved
	inPlace    bool // when it last ran, it used the ranks' buffers where they lie
}

// A route is the text that `explain` prints for a plan: its method inside a node, its algorithm between nodes, and its leaders.
type route struct{ method, algorithm, leaders Choice }

// Choose fills in the plan of the collective s. The ranks compare the program's
// call, which is s itself unless s is a step of another call.
func (p *Plan) Choose(programCall, s call.Signature, in *Inputs) {
	p.Signature, p.run, p.route, p.Windows = s, (*Engine).runRound, nil, nil
	p.round.Round, p.round.inPlace, p.round.isPrepared = plan.Round{Call: programCall, Signature: s, Offsets: p.round.Offsets}, false, false
	p.round.gathersTo, p.round.order, p.round.codec, p.round.sendsEarly = -1, nil, nil, false
	p.round.Kind = s.Kind.WithEqualCounts()
	if s.OnGPU {
		p.chooseOnGPU(in)
	} else {
		p.chooseOnHost(in)
	}
}

func (p *Plan) chooseOnHost(in *Inputs) {
	s := p.Signature
	switch s.Kind {
	case call.Allreduce:
		p.round.chooseAllreduce(in)
	case call.Reduce:
		p.round.chooseReduce(in)
	case call.Bcast:
		p.round.chooseBcast(in)
	case call.Allgather, call.AllgatherV:
		p.round.chooseAllgather(in)
	case call.ReduceScatter, call.ReduceScatterV:
		p.round.chooseReduceScatter(in)
	case call.Barrier:
		p.round.chooseBarrier(in)
	case call.Gather, call.GatherV:
		p.chooseGather(in)
	case call.Scatter, call.ScatterV:
		p.chooseScatter(in)
	case call.Alltoall, call.AlltoallV:
		p.chooseAlltoall(in)
	case call.Scan, call.Exscan:
		p.chooseScan(in)
	case call.AllreduceFunc:
		p.chooseAllreduceFunc(in)
	case call.PingPong, call.SendRecv, call.Multicast:
		p.choosePattern(in)
	}
	if s.Kind.Is(call.Varying) && s.Kind.WithEqualCounts().Is(call.Blockwise) {
		p.adaptToVaryingCounts(in)
	}
	if p.round.Piggybacked {
		p.round.Payload = p.round.SentBytes(in.Size())
	}
}

// useAllgather chooses a method whose round is an Allgather of count elements a rank.
func (p *Plan) useAllgather(in *Inputs, count int64, run method) {
	p.run, p.round.Signature = run, call.Signature{Kind: call.Allgather, Type: p.Type, Count: count}
	p.round.chooseAllgather(in)
}

// useRoute chooses a method whose round only compares the signatures.
func (p *Plan) useRoute(in *Inputs, words *route, run method) {
	p.run, p.route = run, words
	p.round.chooseBarrier(in)
}

// oversubscribed reports whether the ranks share cores. It is for a communicator on one node.
func (in *Inputs) oversubscribed() bool { return in.Nodes[0].Oversubscribed }

func orElse(setting, automatic int) int {
	if setting == config.Auto {
		return automatic
	}
	return setting
}
