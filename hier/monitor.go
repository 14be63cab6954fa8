package hier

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
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// askPatience is how long a rank has to say what it is doing, before it counts as stopped.
const askPatience = time.Second

// A monitor decides when a call must be given up. It is the communicator's
// wait.Monitor, and its control.Owner.
type monitor struct {
	comm *Comm

	// The goroutine in the call has these to itself.
	ctx       context.Context
	round     uint64
	signature *call.Signature
	failure   error       // what broke the communicator
	unwatch   func() bool // stops the context from ringing the bell
	lastIdle  time.Duration
	warned    bool
	verdict   chan control.Absence // non-nil once the timeout has passed

	working atomic.Bool // set-up is busy, and not waiting
	node    atomic.Pointer[shm.Node]
	bell    atomic.Pointer[wait.Bell]

	mu      sync.Mutex
	awaited []int

	lifetime  context.Context
	end       context.CancelFunc
	inquiries sync.WaitGroup
}

func (m *monitor) init(c *Comm) {
	m.comm = c
	m.lifetime, m.end = context.WithCancel(context.Background())
}

func (m *monitor) stop() {
	m.end()
	m.inquiries.Wait()
}

func (m *monitor) begin(round uint64, signature *call.Signature) error {
	m.round, m.signature, m.lastIdle = round, signature, -1
	return m.Check()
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
		return errClosing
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
		m.warned, m.verdict = false, nil
	}
	if m.lastIdle = idle; idle >= wait.FirstSleep && m.unwatch == nil {
		m.unwatch = context.AfterFunc(m.ctx, c.group.Wake)
	}

	if f := c.group.Fault(); f != nil && idle > wait.FirstSleep {
		c.group.Watch(awaited)
		if f.Kind == fault.Died && slices.Contains(awaited, f.Rank) && idle > m.lastWords(f.Rank) {
			return f
		}
	}
	timeout, signature := c.settings.Timeout, *m.signature
	if !m.warned && idle >= config.WarnAfter(timeout) {
		m.warned = true
		m.inquire(awaited, func(a control.Absence) {
			c.log.Warn("still waiting: "+a.Text, zap.Stringer("call", signature), zap.Duration("waited", idle.Round(time.Millisecond)))
		})
	}
	if timeout > 0 && idle >= timeout && m.verdict == nil {
		verdict := make(chan control.Absence, 1)
		m.verdict = verdict
		m.inquire(awaited, func(a control.Absence) { verdict <- a })
	}
	select {
	case a := <-m.verdict:
		return fault.New(fault.Timeout, a.Rank, "after %v in %v, %s (or raise %s)", timeout, signature, a.Text, config.Timeout)
	default:
		return nil
	}
}

// lastWords is how long data may still come from a dead rank. Its sockets do not
// say: they stay open if it left a forked child behind.
func (m *monitor) lastWords(rank int) time.Duration {
	if c := m.comm; c.members[rank].Node == c.members[c.rank].Node {
		return noticeGrace
	}
	return 15 * time.Second // lost packets are sent again
}

// inquire finds who holds up the round, while the call goes on waiting.
func (m *monitor) inquire(awaited []int, report func(control.Absence)) {
	round, awaited := m.round, slices.Clone(awaited)
	m.inquiries.Go(func() {
		if absence := m.comm.group.FindAbsent(m.lifetime, round, awaited, askPatience); m.lifetime.Err() == nil {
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
	m.comm.wakeOffice()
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
	if o := m.comm.post.office.Load(); o != nil && o.Awaited() != nil {
		return true, o.Awaited()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.comm.gate.inCall(), slices.Clone(m.awaited)
}
