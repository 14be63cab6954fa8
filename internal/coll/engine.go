package coll

import (
	"cmp"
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

	plans [call.NumKinds]Plan // the last of each kind, since programs repeat their calls
	step  Plan                // the last of RunStep
	last  *Plan

	// What the methods work with.
	ops             []p2p.Op
	buffers         [numScratch][]byte
	sends, receives [][]byte // by rank, where counts vary
	offsets         []int    // see plan.Round
	userOp          *call.UserOperation
}

// NewEngine returns the engine of a communicator that waits with waiter. It can run once Place has been called.
func NewEngine(comm Communicator, waiter *wait.Waiter) *Engine {
	return &Engine{comm: comm, waiter: waiter}
}

// Trace has the engine mark the phases of each call.
func (e *Engine) Trace(phases *trace.Phases) { e.phases = phases }

// Run checks a collective's arguments, plans it and runs it.
func (e *Engine) Run(a *call.Args) error {
	p := &e.plans[a.Kind]
	if !p.madeFor.matches(a) {
		if a.Kind.Is(call.Varying) {
			return e.runVarying(a)
		}
		if err := e.plan(p, a); err != nil {
			return e.invalid(err)
		}
	}
	if err := p.CheckBuffers(e.rank, e.inputs.Size(), call.ExtentOf(a.Dst), call.ExtentOf(a.Src)); err != nil {
		return e.invalid(err)
	}
	e.last, e.userOp = p, a.UserOp
	dst, src := p.InUse(e.rank, a.Dst, a.Src)
	return p.run(e, p, dst, src)
}

func (e *Engine) plan(p *Plan, a *call.Args) error {
	s, err := a.Signature(e.inputs.Size(), len(a.Dst), len(a.Src))
	if err := cmp.Or(err, s.CheckOp()); err != nil {
		return err
	}
	p.Choose(s, s, &e.inputs)
	p.madeFor = planKey{true, a.Type, a.Op, a.Folded, a.Root, len(a.Dst), len(a.Src)}
	return nil
}

// A planKey is the arguments that a plan was made for. Comparing them is faster than making their signature.
type planKey struct {
	isSet                    bool
	typ                      kernel.Type
	op                       kernel.Op
	folded                   call.ElementSize
	root, dstBytes, srcBytes int
}

func (k *planKey) matches(a *call.Args) bool {
	return k.isSet && k.srcBytes == len(a.Src) && k.dstBytes == len(a.Dst) && k.typ == a.Type && k.op == a.Op && k.folded == a.Folded && k.root == a.Root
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
	if err != nil {
		return err
	}
	if !r.isReserved {
		if err := node.Reserve(&r.Round); err != nil {
			return err
		}
		if err := node.AwaitPeers(); err != nil {
			return err
		}
		r.isReserved = true
	}
	node.Begin(number, &r.Round, dst, src)
	before := e.waiter.Waited()
	delivered, err := e.small(e.levels, r)
	if waited := e.waiter.Waited() - before; waited > 0 {
		e.comm.Arrived(number, waited)
	}
	e.phases.Mark(trace.SignatureExchange, true)
	e.waiter.Pipelining = true
	switch {
	case delivered || err != nil:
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
	return node.End(err)
}
