package comm

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// inquiryTimeout is how long a rank has to say what it is doing, before it counts as stopped.
const inquiryTimeout = time.Second

// A monitor decides when a call must be given up. It is the communicator's
// wait.Monitor, its control.Owner, and what its engine sees of it.
type monitor struct {
	comm *Comm

	// The goroutine in the call has these to itself.
	ctx       context.Context
	round     uint64
	signature call.Signature // of the program's call
	failure   error          // what broke the communicator
	unwatch   func() bool    // stops the context from ringing the bell
	lastIdle  time.Duration
	warned    bool
	culprit   chan control.Absence // non-nil once the timeout has passed

	working atomic.Bool // set-up is busy, and not waiting
	node    atomic.Pointer[shm.Node]
	bell    atomic.Pointer[wait.Bell]

	mu      sync.Mutex
	awaited []int

	lifetime  context.Context
	end       context.CancelFunc
	inquiries sync.WaitGroup
}

func (m *monitor) stop() {
	m.end()
	m.inquiries.Wait()
}

// expectRound makes a fault in the next round end the waits from here on.
func (m *monitor) expectRound() error {
	m.round, m.lastIdle = m.comm.group.Started.Load()+1, -1
	return m.Check()
}

// BeginRound numbers the engine's next round.
func (m *monitor) BeginRound(programCall *call.Signature) (uint64, error) {
	m.signature = *programCall
	if err := m.expectRound(); err != nil {
		return 0, err
	}
	sys.StoreRelease(&m.comm.group.Started, m.round)
	return m.round, nil
}

// Transfer carries out the engine's messages.
func (m *monitor) Transfer(ops []p2p.Op) error {
	e := m.comm.messages.open()
	if e == nil {
		return fault.ErrClosed
	}
	if m.comm.engine.Waiter.Background {
		return e.DoInBackground(m.ctx, m.comm.network.name, ops...)
	}
	return e.Do(m.ctx, m.comm.network.name, ops...)
}

// forgetContext ends a call.
func (m *monitor) forgetContext() {
	if m.ctx = nil; m.unwatch != nil {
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
	if f := c.group.Fault(); f != nil && f.Round <= m.round {
		return f
	}
	if m.ctx.Err() != nil {
		return fault.FromContext(m.ctx, c.rank)
	}
	return nil
}

// Stalled warns of a long wait, and ends one that outlasts the timeout.
func (m *monitor) Stalled(idle time.Duration, awaited []int) error {
	c := m.comm
	m.mu.Lock()
	m.awaited = append(m.awaited[:0], awaited...)
	m.mu.Unlock()
	if m.lastIdle < 0 || idle < m.lastIdle { // this is another wait
		m.warned, m.culprit = false, nil
	}
	if m.lastIdle = idle; idle >= wait.FirstSleep && m.unwatch == nil {
		m.unwatch = context.AfterFunc(m.ctx, c.group.Wake)
	}

	if f := c.group.Fault(); f != nil && idle > wait.FirstSleep {
		c.group.Watch(awaited)
		if f.Kind == fault.Died && slices.Contains(awaited, f.Rank) && idle > m.lateDataTimeout(f.Rank) {
			return f
		}
	}
	timeout, signature := c.settings.Timeout, m.signature
	if !m.warned && idle >= config.WarnAfter(timeout) {
		m.warned = true
		m.inquire(awaited, func(a control.Absence) {
			c.Log().Warn("still waiting: "+a.Text, zap.Stringer("call", signature), zap.Duration("waited", idle.Round(time.Millisecond)))
		})
	}
	if timeout > 0 && idle >= timeout && m.culprit == nil {
		culprit := make(chan control.Absence, 1)
		m.culprit = culprit
		m.inquire(awaited, func(a control.Absence) { culprit <- a })
	}
	select {
	case a := <-m.culprit:
		return fault.New(fault.Timeout, a.Rank, "after %v in %v, %s (or raise %s)", timeout, signature, a.Text, config.Timeout)
	default:
		return nil
	}
}

// lateDataTimeout is how long data may still come from a dead rank. Its sockets do not
// say: they stay open if it left a forked child behind.
func (m *monitor) lateDataTimeout(rank int) time.Duration {
	if c := m.comm; c.members[rank].Node == c.members[c.rank].Node {
		return control.NoticeGrace
	}
	return 15 * time.Second // lost packets are sent again
}

// inquire finds who holds up the round, while the call goes on waiting.
func (m *monitor) inquire(awaited []int, report func(control.Absence)) {
	round, awaited := m.round, slices.Clone(awaited)
	m.inquiries.Go(func() {
		if absence := m.comm.group.FindAbsent(m.lifetime, round, awaited, inquiryTimeout); m.lifetime.Err() == nil {
			report(absence)
			m.comm.group.Wake()
		}
	})
}

// Wake ends the sleep of the call in progress, if any.
func (m *monitor) Wake() {
	if bell := m.bell.Load(); bell != nil {
		bell.Ring(wait.Anyone)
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

// Activity says whether a call is in progress, and whom it last waited for.
func (m *monitor) Activity() (inCall bool, awaited []int) {
	if e := m.comm.messages.endpoint.Load(); e != nil && e.Awaited() != nil {
		return true, e.Awaited()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.comm.gate.inCall(), slices.Clone(m.awaited)
}
