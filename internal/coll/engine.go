package coll

import (
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Communicator is what an Engine needs from the communicator that it serves.
type Communicator interface {
	// BeginRound returns the number of the next round, or the error that has ended the call.
	BeginRound(programCall *call.Signature) (uint64, error)
	// Transfer carries out sends and receives, and returns when all are done.
	Transfer(ops []p2p.Op) error
	// Arrived is told of a round that had to wait for all ranks to begin it.
	Arrived(round uint64, waited time.Duration)
}

// An Engine runs one rank's part of each plan, one at a time. With a dry meter it needs no peers, and only counts.
type Engine struct {
	comm   Communicator
	waiter *wait.Waiter
	meter  kernel.Meter
	phases *trace.Phases // nil unless calls are recorded

	inputs     Inputs
	rank       int
	levels     *levels
	flat       *levels // for the linear algorithms; nil unless a setting asks for them
	transports []inter.Transport

	kept          keptPlans
	step, varying Plan // the last of RunStep, and of a call with varying counts
	last          *Plan

	// What the methods work with.
	ops             []p2p.Op
	buffers         [numScratch][]byte
	sends, receives [][]byte // by rank, where counts vary
	offsets         []int    // see plan.Round
	terms           [][]byte // of a Scan
	userOp          *call.UserOperation
	gpuCall         *GPUCall
}

// NewEngine returns the engine of a communicator that waits with waiter. It can run once Place has been called.
func NewEngine(comm Communicator, waiter *wait.Waiter) *Engine {
	return &Engine{comm: comm, waiter: waiter}
}

// Trace has the engine mark the phases of each call.
func (e *Engine) Trace(phases *trace.Phases) { e.phases = phases }

// Run checks a collective's arguments, plans it and runs it. For a call that it has seen before, only the buffers' places are new.
func (e *Engine) Run(a *call.Args) error {
	p := e.kept.find(a)
	if p == nil {
		if a.Kind.Is(call.Varying) {
			return e.runVarying(a)
		}
		var err error
		if p, err = e.kept.add(a, e.rank, &e.inputs); err != nil {
			return e.invalid(err)
		}
	}
	dst, src := a.Dst, a.Src
	if !p.usesDst {
		dst = nil
	}
	if !p.usesSrc {
		src = nil
	}
	if d, s := call.ExtentOf(dst), call.ExtentOf(src); s.Address-d.Address != p.inPlaceOffset && d.Overlaps(s) {
		return e.invalid(p.CheckBuffers(e.rank, e.inputs.Size(), d, s))
	}
	e.last, e.userOp = &p.Plan, a.UserOp
	return p.run(e, &p.Plan, dst, src)
}

// RunStep runs the collective s as one step of the program's call. It has equal counts, and good arguments.
func (e *Engine) RunStep(programCall, s call.Signature, dst, src []byte) error {
	p := &e.step
	if p.Signature != s || p.round.Call != programCall || p.run == nil {
		p.Choose(programCall, s, &e.inputs)
	}
	dst, src = p.InUse(e.rank, dst, src)
	return p.run(e, p, dst, src)
}

// PeekLast is the signature of Last, for any goroutine.
func (e *Engine) PeekLast() (s call.Signature, isSet bool) {
	if p := raw.Peek(&e.last); p != nil {
		return raw.Peek(&p.Signature), true
	}
	return s, false
}

// Last is the plan of the last Run, or nil.
func (e *Engine) Last() *Plan { return e.last }

func (e *Engine) invalid(err error) error { return fault.New(fault.Invalid, e.rank, "%w", err) }

// runRound runs the plan's round. For most calls that is the whole method.
func (e *Engine) runRound(p *Plan, dst, src []byte) error {
	r, node := &p.round, e.levels.node
	number, err := e.comm.BeginRound(&r.Call)
	if err == nil && !r.isPrepared {
		err = e.prepare(r)
	}
	if err != nil {
		return err
	}
	node.Begin(number, &r.Round, dst, src)
	before := e.waiter.Waited()
	delivered, err := e.small(e.levels, r)
	if waited := e.waiter.Waited() - before; waited > 0 {
		e.comm.Arrived(number, waited)
	}
	e.phases.Mark(trace.SignatureExchange, true)
	if r.inPlace = false; !delivered && err == nil {
		err = e.moveChunks(number, r, dst, src)
	}
	return node.End(err)
}

// prepare does what a round needs only before it first runs.
func (e *Engine) prepare(r *round) error {
	node := e.levels.node
	if err := node.Reserve(&r.Round); err != nil {
		return err
	}
	if err := node.AwaitPeers(); err != nil {
		return err
	}
	node.Prepare(&r.exchange, &r.Round)
	r.isPrepared = true
	return nil
}

// moveChunks moves the data that a round's signature exchange has not delivered.
func (e *Engine) moveChunks(number uint64, r *round, dst, src []byte) (err error) {
	node := e.levels.node
	e.waiter.Pipelining = true
	switch {
	case r.Staged && e.meter.Dry: // it only copies, which no Cost counts
	case r.Staged:
		err = e.staged(node)
	case r.algorithm == inter.Linear:
		e.flat.node.Begin(number, &r.Round, dst, src)
		err = e.flat.node.End(e.large(e.flat, r))
	default:
		if r.Piggybacked && !node.InPlace() { // only some ranks' buffers are from Alloc, so it needs the rings after all
			err = node.Reserve(nil)
		}
		if err == nil {
			err = e.large(e.levels, r)
		}
	}
	e.waiter.Pipelining, r.inPlace = false, node.InPlace() && r.algorithm != inter.Linear
	return err
}
