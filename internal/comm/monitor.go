package comm

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// A monitor connects the call in progress to its context and to the failure model. It is
// the communicator as the layers below see it: a step.Call, a coll.Communicator and a failure.Owner.
type monitor struct {
	comm     *Comm
	failures *failure.Detector

	// Only the goroutine that is in the call uses these fields.
	ctx       context.Context
	round     uint64
	signature call.Signature // of the program's call
	failure   error          // what broke the communicator
	unwatch   func() bool    // cancels the wake-up that Stalled has registered on ctx
	wait      failure.Wait
	operation failure.Operation // kept here, off the heap

	timeout atomic.Int64 // see SetCallTimeout

	node  atomic.Pointer[shm.Node] // nil until the communicator is connected
	woken chan struct{}            // wakes the calls that sleep on channels

	// failureBeforeCall is the value that family.lastFailure had when the latest call on this communicator began.
	failureBeforeCall atomic.Pointer[jobFailure]
	// programKnows says that the program has been told of this communicator's failure, or has caused it.
	programKnows atomic.Bool
}

func (m *monitor) start(c *Comm) {
	path := c.path
	m.comm, m.failures, m.wait.Detector, m.woken = c, path.Group.Failures, path.Group.Failures, make(chan struct{}, 1)
	m.failureBeforeCall.Store(c.family.lastFailure.Load())
	m.failures.SetTimeout(path.Settings.Timeout)
	path.Group.Start(failure.Setup{Owner: m, Rank: path.Rank, Members: path.IDs, Log: path.Log, Labels: path.Labels, HostTimeout: path.Settings.HostTimeout})
}

func (m *monitor) Rank() int                { return m.comm.rank }
func (m *monitor) Size() int                { return m.comm.size }
func (m *monitor) Context() context.Context { return m.ctx }
func (m *monitor) Group() *control.Group    { return m.comm.path.Group }
func (m *monitor) Sign(s call.Signature)    { m.signature = s }
func (m *monitor) EndWait()                 { m.wait.End() }
func (m *monitor) Woken() <-chan struct{}   { return m.woken }

func (m *monitor) Step(s call.Signature, dst, src []byte) error {
	return m.comm.engine.RunStep(m.signature, s, dst, src)
}

func (m *monitor) ExpectRound() error {
	m.round = m.failures.Started.Load() + 1
	m.wait.End()
	return m.Check()
}

// BeginRound numbers the engine's next round.
func (m *monitor) BeginRound(programCall *call.Signature) (uint64, error) {
	m.signature = *programCall
	if err := m.ExpectRound(); err != nil {
		return 0, err
	}
	sys.StoreRelease(&m.failures.Started, m.round)
	return m.round, nil
}

// Transfer runs the engine's point-to-point messages. They count as part of the engine's last round.
func (m *monitor) Transfer(ops []p2p.Op) error {
	m.wait.End()
	e := m.comm.messages.open()
	switch {
	case e == nil:
		return fault.ErrClosed
	case m.comm.waiter.Background:
		return e.DoInBackground(m.ctx, m.comm.path.Provider(), ops...)
	}
	return e.Do(m.ctx, m.comm.path.Provider(), ops...)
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

// Check returns an error if the call must end: Close has begun, the round cannot finish, or the context is done.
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

// Stalled reports a wait to the failure detector, which warns if it is long. It returns an error once the wait has timed out.
func (m *monitor) Stalled(idle time.Duration, awaited []int) error {
	if idle >= wait.FirstSleep && m.unwatch == nil {
		m.unwatch = context.AfterFunc(m.ctx, m.failures.Wake)
	}
	timeout := time.Duration(m.timeout.Load())
	if timeout > 0 && idle >= timeout { // with a per-call timeout, ask every rank, so that the error names all that are missing
		awaited = m.comm.path.RanksWhere(func(rank int) bool { return rank != m.comm.rank })
	}
	m.operation = failure.Operation{Awaited: awaited, Round: m.round, Call: m.signature, Timeout: timeout}
	if m.comm.waiter.IsOnDevice() {
		m.operation.Awaited, m.operation.OwnFault = nil, failure.StuckGPU
	}
	if f := m.wait.Stalled(idle, &m.operation); f != nil {
		return f
	}
	return nil
}

// Wake ends the sleep of the call in progress, if any.
func (m *monitor) Wake() {
	if m.node.Load() != nil { // the bell lies in the node's segment
		m.comm.waiter.Bell.Ring(wait.Anyone)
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
