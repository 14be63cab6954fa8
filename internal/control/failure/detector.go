package failure

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// Grace is how long a rank waits for a notice that should be in flight: why a peer has gone, or which cause
// was decided. Notices use the control plane, so they can arrive after a data link has broken.
const Grace = 500 * time.Millisecond

// A Network is the control plane of one communicator. It names ranks by their IDs.
type Network interface {
	// Tell sends a notice to the members that this rank has links to. It does not block.
	Tell(n Notice)
	// Link connects to a rank, so that this rank will learn of its end. It reports whether the rank has gone already.
	Link(ctx context.Context, rank int) (gone bool)
	// Ask asks a rank what it is waiting for. It takes a few seconds at most.
	Ask(ctx context.Context, rank int) Report
	// IsCutOffFrom asks rank to probe the host of other. It returns true if rank answers that the probe failed.
	IsCutOffFrom(ctx context.Context, rank, other int) bool
	// GiveUp tells all members that a host or a link is lost.
	GiveUp(l Loss)
	NodeOf(rank int) int
	Name(rank int) string
	Describe(rank int) string
}

// An Owner is the communicator that a Detector serves. Its methods are called from any goroutine, and never after Stop.
type Owner interface {
	// Wake wakes the communicator's sleeping calls.
	Wake()
	// Completed is the last round that a rank has finished, if shared memory shows that.
	Completed(rank int) (round uint64, known bool)
	// InCall reports whether a collective is in progress.
	InCall() bool
}

// A Setup is what a Detector knows of its communicator.
type Setup struct {
	Owner   Owner
	Rank    int
	Members []int // their IDs
	Log     *zap.Logger
	Labels  *phrase.Labels // for the log
	// HostTimeout is the value of HIER_HOST_TIMEOUT.
	HostTimeout time.Duration
}

// A Detector keeps a communicator's State up to date. Any goroutine may use it.
type Detector struct {
	// Started is the last round that this rank began. The owner writes it.
	Started atomic.Uint64
	Setup

	network Network
	waits   *Waits
	rankOf  map[int]int // by ID

	timeout, hostTimeout atomic.Int64

	// Copies from state, for the fast path.
	limit   atomic.Pointer[fault.Fault]
	revoked atomic.Bool

	lifetime  context.Context
	end       context.CancelFunc
	helpers   sync.WaitGroup
	inquiring sync.Mutex // one search at a time

	mu        sync.Mutex
	state     State
	running   bool
	early     []Notice     // heard before Start
	proposed  *fault.Fault // this rank's own proposal, which still wraps the original Go error
	changed   chan struct{}
	stopGrace func()
	watched   map[int]bool
	suspected map[int]bool
}

// NewDetector returns a Detector that keeps what it hears until Start.
func NewDetector(network Network, waits *Waits) *Detector {
	d := &Detector{network: network, waits: waits, changed: make(chan struct{}), watched: map[int]bool{}, suspected: map[int]bool{}}
	d.lifetime, d.end = context.WithCancel(context.Background())
	return d
}

// Start sets the communicator's ranks, and handles the notices that arrived earlier.
func (d *Detector) Start(setup Setup) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.Setup, d.state.Rank, d.state.Size, d.running = setup, setup.Rank, len(setup.Members), true
	d.SetHostTimeout(setup.HostTimeout)
	d.rankOf = make(map[int]int, len(d.Members))
	for rank, id := range d.Members {
		d.rankOf[id] = rank
	}
	for _, n := range d.early {
		d.publish(d.state.Hear(n))
	}
	d.early = nil
}

// Timeout is how long a wait lasts for a rank that is alive and absent. Zero is for ever.
func (d *Detector) Timeout() time.Duration { return time.Duration(d.timeout.Load()) }

// HostLimit is how long a host may be silent. Zero is for ever.
func (d *Detector) HostLimit() time.Duration { return d.HostLimitUnder(d.Timeout()) }

// HostLimitUnder is HostLimit for a call with a timeout of its own.
func (d *Detector) HostLimitUnder(timeout time.Duration) time.Duration {
	return config.HostLimit(time.Duration(d.hostTimeout.Load()), timeout)
}

// SetHostTimeout replaces the value of HIER_HOST_TIMEOUT on this rank.
func (d *Detector) SetHostTimeout(timeout time.Duration) { d.hostTimeout.Store(int64(timeout)) }

// SetTimeout changes Timeout on this rank, for the waits in progress too.
func (d *Detector) SetTimeout(timeout time.Duration) { d.timeout.Store(int64(timeout)) }

// Stop ends the Detector's goroutines. Its state can still be read.
func (d *Detector) Stop() {
	d.mu.Lock()
	d.running = false
	if d.stopGrace != nil {
		d.stopGrace()
	}
	d.mu.Unlock()
	d.end()
	d.helpers.Wait()
}

// update changes the state, and acts on the change.
func (d *Detector) update(change func(*State) []Notice) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.running {
		d.publish(change(&d.state))
	}
}

func (d *Detector) publish(tell []Notice) {
	for _, n := range tell { // notify the neighbours first: once the owner sees the failure, the process may exit
		d.network.Tell(n)
	}
	if d.state.Revoked() && d.state.Cause() == nil && d.stopGrace == nil {
		d.stopGrace = wait.AfterFunc(Grace, func() { d.update((*State).Settle) })
	}
	d.limit.Store(d.state.Limit())
	d.revoked.Store(d.state.Revoked())
	close(d.changed)
	d.changed = make(chan struct{})
	d.Owner.Wake()
}

// await returns once a condition on the state holds, or ctx or the Detector has ended.
func (d *Detector) await(ctx context.Context, holds func(*State) bool) bool {
	for {
		d.mu.Lock()
		done, changed := holds(&d.state), d.changed
		d.mu.Unlock()
		if done {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		case <-d.lifetime.Done():
			return false
		}
	}
}

// Wake wakes the owner, unless the Detector has been stopped.
func (d *Detector) Wake() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.running {
		d.Owner.Wake()
	}
}

// Hear takes in a notice from another rank.
func (d *Detector) Hear(n Notice) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.running {
		d.publish(d.state.Hear(n))
	} else {
		d.early = append(d.early, n)
	}
}

// News is State.News.
func (d *Detector) News() []Notice {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.state.News()
}

// Lose takes in a loss that the control plane has found or heard of.
func (d *Detector) Lose(l Loss) {
	d.update(func(s *State) []Notice {
		switch f := d.faultOf(l); {
		case f == nil:
			return nil
		case f.Kind == fault.Cut:
			return d.propose(f)
		default:
			return s.Remove(d.withRound(f))
		}
	})
}

// withRound sets the first round that a departed rank cannot finish. The rank may have finished its
// part of the current round, but it cannot have finished a round that this rank has not begun.
func (d *Detector) withRound(f *fault.Fault) *fault.Fault {
	round := min(f.Round, d.Started.Load()+1)
	if completed, known := d.Owner.Completed(f.Rank); known {
		round = min(round, completed+1)
	}
	return f.At(round)
}

// Limit is State.Limit. It costs one load.
func (d *Detector) Limit() *fault.Fault { return d.limit.Load() }

// Revoked is State.Revoked. It costs one load.
func (d *Detector) Revoked() bool { return d.revoked.Load() }

// IsFinishing reports whether this rank is in a collective that can still finish, although a failure dooms a later round.
func (d *Detector) IsFinishing() (is bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.running || d.state.Limit() == nil {
		return false
	}
	completed, _ := d.Owner.Completed(d.Rank)
	round := d.Started.Load()
	return completed < round && round < d.state.Limit().Round
}

func (d *Detector) isInCall() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.running && d.Owner.InCall()
}

func (d *Detector) hasDeparted() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.state.Gone(d.state.Rank) != nil
}

// Gone is State.Gone. It may miss a rank's end unless Watch has been called for that rank.
func (d *Detector) Gone(rank int) *fault.Fault {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.state.Gone(rank)
}

// Depart tells the other ranks that this rank is closing the communicator. Only the calls that still need this rank will fail.
func (d *Detector) Depart(f *fault.Fault) {
	d.update(func(s *State) []Notice { return s.Hear(Notice{Departed, f.At(d.Started.Load() + 1)}) })
}

// Revoke breaks the communicator on all ranks. They may still finish the rounds that this rank has finished.
// When Revoke returns, the notice has been written to the sockets, so this process may exit.
func (d *Detector) Revoke(f *fault.Fault) {
	d.update(func(*State) []Notice { return d.propose(f) })
}

func (d *Detector) propose(f *fault.Fault) []Notice {
	completed, _ := d.Owner.Completed(d.Rank)
	if !d.state.Revoked() {
		d.proposed = f
	}
	return d.state.Propose(f.At(completed + 1))
}

// Fail is Revoke for a call that must return an error. It returns the cause that all ranks report.
// That takes one round trip, or the Grace period if the rank that should answer is stopped.
func (d *Detector) Fail(f *fault.Fault) *fault.Fault {
	d.Revoke(f.Root())
	cause := d.Cause()
	if cause == nil { // the communicator has been closed meanwhile
		return f
	}
	return cause.Beside(f, d.Rank)
}

// Cause waits until the ranks have decided why the communicator was revoked, and returns that fault.
func (d *Detector) Cause() *fault.Fault {
	d.await(context.Background(), func(s *State) bool { return s.Cause() != nil })
	d.mu.Lock()
	defer d.mu.Unlock()
	d.state.Settle() // in case Stop has ended the wait
	cause := d.state.Cause()
	if cause != nil && cause.Origin == d.Rank && d.proposed != nil {
		return d.proposed
	}
	return cause
}

// FirstDeath replaces a fault about a rank's end with the first death that this rank heard of, which may have caused the later end.
func (d *Detector) FirstDeath(f *fault.Fault) *fault.Fault {
	d.mu.Lock()
	defer d.mu.Unlock()
	if first := d.state.firstDeath; first != nil && f.IsEnd() && f.Because == nil {
		return first
	}
	return f
}

// Describe names a rank's process, for people.
func (d *Detector) Describe(rank int) string {
	process := d.network.Describe(d.Members[rank])
	if d.Members[rank] == rank {
		return process
	}
	return d.network.Name(d.Members[rank]) + ", " + process
}
