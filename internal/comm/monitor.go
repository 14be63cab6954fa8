package comm

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// A monitor connects the collective in progress to its context and to the failure model, package
// failure. It is the communicator's wait.Monitor, its failure.Owner, and what its engine sees of it.
type monitor struct {
	comm     *Comm
	failures *failure.Detector

	// The goroutine in the call has these to itself.
	ctx       context.Context
	round     uint64
	timeout   time.Duration  // see SetCallTimeout
	signature call.Signature // of the program's call
	failure   error          // what broke the communicator
	unwatch   func() bool    // stops the context from ringing the bell
	wait      failure.Wait
	operation failure.Operation // kept here, off the heap

	node  atomic.Pointer[shm.Node]
	bell  atomic.Pointer[wait.Bell]
	woken chan struct{} // is the bell of the calls that sleep on channels
}

// expectRound makes a fault in the next round end the waits from here on.
func (m *monitor) expectRound() error {
	m.round = m.failures.Started.Load() + 1
	m.wait.End()
	return m.Check()
}

// BeginRound numbers the engine's next round.
func (m *monitor) BeginRound(programCall *call.Signature) (uint64, error) {
	m.signature = *programCall
	if err := m.expectRound(); err != nil {
		return 0, err
	}
	sys.StoreRelease(&m.failures.Started, m.round)
	return m.round, nil
}

// Transfer carries out the engine's messages. They count as part of its last round.
func (m *monitor) Transfer(ops []p2p.Op) error {
	m.wait.End()
	e := m.comm.messages.open()
	switch {
	case e == nil:
		return fault.ErrClosed
	case m.comm.engine.Waiter.Background:
		return e.DoInBackground(m.ctx, m.comm.network.name, ops...)
	}
	return e.Do(m.ctx, m.comm.network.name, ops...)
}

// endCall forgets the call's wait and its context.
func (m *monitor) endCall() {
	m.wait.End()
	m.ctx = nil
	if m.unwatch != nil {
		m.unwatch()
		m.unwatch = nil
	}
}

// Check returns the error that ends the call, if there is one yet.
func (m *monitor) Check() error {
	c := m.comm
	if c.gate.closing.Load() {
		return fault.ErrClosed
	}
	if f := m.failures.Limit(); f != nil && f.Round <= m.round {
		return f
	}
	if m.ctx.Err() != nil {
		return fault.FromContext(m.ctx, c.rank)
	}
	return nil
}

// Stalled has the failure model warn of a long wait, and end one that outlasts the timeout.
func (m *monitor) Stalled(idle time.Duration, awaited []int) error {
	if idle >= wait.FirstSleep && m.unwatch == nil {
		m.unwatch = context.AfterFunc(m.ctx, m.failures.Wake)
	}
	if m.timeout > 0 && idle >= m.timeout { // a monitored barrier is to name all the ranks that are missing
		awaited = m.comm.ranksWhere(func(rank int) bool { return rank != m.comm.rank })
	}
	m.operation = failure.Operation{Awaited: awaited, Round: m.round, Call: m.signature, Timeout: m.timeout}
	if f := m.wait.Stalled(idle, &m.operation); f != nil {
		return f
	}
	return nil
}

// Wake ends the sleep of the call in progress, if any.
func (m *monitor) Wake() {
	if bell := m.bell.Load(); bell != nil {
		bell.Ring(wait.Anyone)
	}
	select {
	case m.woken <- struct{}{}:
	default:
	}
	m.comm.messages.wake()
}

// Completed is the last round that a rank finished, if shared memory shows that.
func (m *monitor) Completed(rank int) (round uint64, known bool) {
	if node := m.node.Load(); node != nil {
		return node.Completed(rank)
	}
	return 0, false
}

// InCall reports whether a collective is in progress.
func (m *monitor) InCall() bool { return m.comm.gate.inCall() }
