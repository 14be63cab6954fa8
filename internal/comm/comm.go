// Package comm is the communicator that every front calls: hier, gpuipc, Python and the
// commands. It works on bytes, with the element type as a value.
//
// It keeps calls in order (call.go, request.go), makes communicators (job.go, split.go, shrink.go, grow.go,
// setup.go, network.go) and shared memory (memory.go), and passes a call's waits and errors to the
// failure model (monitor.go, failure.go). It shows how it does in stats.go and status.go. Package coll chooses and runs each collective's method, package
// p2p carries the messages, and package control/failure finds the culprit of a timeout.
//
// A front declares its own type with Comm as the underlying one, and converts the pointer.
// So Comm must have no exported or embedded field: the front's users would see it.
package comm

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// A Comm is one rank's end of a communicator. A nil Comm has size 0 and rank -1, and its calls fail.
type Comm struct {
	job      *job
	group    *control.Group
	settings *config.Config
	front    string // the package that errors name
	isWorld  bool

	rank                 int
	localRank, localSize int
	ids                  []int
	members              []plan.Member
	layout               *plan.Layout

	gate     gate
	newest   atomic.Pointer[Request] // nil if every request has ended
	monitor  monitor
	engine   coll.Engine
	segment  segment
	network  network
	gpuLane  atomic.Pointer[GPULane]
	messages messages
	observer observer
	naming   naming
	next     succession
	mpi      atomic.Pointer[MPI] // nil unless SetMPI was called

	// failureBeforeCall is the job's last failure when the latest call began here.
	failureBeforeCall atomic.Pointer[jobFailure]

	knowsOfFailure atomic.Bool // the program has been told of this communicator's, or has caused it

	value               [2]uint64 // see RunOnValue
	stopOnce, closeOnce sync.Once
}

// newComm starts the group of the ranks with some IDs.
func (j *job) newComm(group *control.Group, ids []int, members []plan.Member, settings *config.Config, userLog *zap.Logger) *Comm {
	c := &Comm{job: j, group: group, settings: settings, front: "hier", ids: ids, members: members, rank: slices.Index(ids, j.Rank)}
	self := j.Plane.Peer(j.Rank)
	for rank, peer := range j.Plane.Peers(ids) {
		if rank == c.rank {
			c.localRank = c.localSize
		} else if peer.Process == self.Process {
			c.engine.Waiter.Goroutines = true
		}
		if peer.Node == self.Node {
			c.localSize++
		}
	}
	logged := j.Rank
	if j.labels != nil { // they translate this communicator's ranks
		logged = c.rank
	}
	log := newLogger(userLog, settings.Log, c.Labels()).With(zap.Int("rank", logged))
	c.observer = observer{userLog: userLog, log: log, logged: map[planKey]bool{}}
	c.monitor.comm, c.messages.comm, c.network.comm = c, c, c
	c.monitor.failures, c.monitor.wait.Detector = group.Failures, group.Failures
	c.monitor.woken = make(chan struct{}, 1)
	c.failureBeforeCall.Store(j.lastFailure.Load())
	c.engine.Comm, c.engine.Waiter.Monitor, c.engine.Waiter.Backoff.UnderQuota = &c.monitor, &c.monitor, j.underQuota
	c.SetTimeout(settings.Timeout)
	group.Start(failure.Setup{Owner: &c.monitor, Rank: c.rank, Members: ids, Log: c.Log(), HostTimeout: settings.HostTimeout})
	return c
}

var noComm = Comm{rank: -1, localRank: -1}

// Rank is this process's number in the communicator.
func (c *Comm) Rank() int { return cmp.Or(c, &noComm).rank }

// Size is the number of ranks.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return len(c.members)
}

// LocalRank is this rank's number among the communicator's ranks on its node.
func (c *Comm) LocalRank() int { return cmp.Or(c, &noComm).localRank }

// LocalSize is the number of the communicator's ranks on this node.
func (c *Comm) LocalSize() int { return cmp.Or(c, &noComm).localSize }

// IDs gives each rank's lasting number in the job.
func (c *Comm) IDs() []int { return slices.Clone(cmp.Or(c, &noComm).ids) }

// Labels are what a larger job calls this communicator's ranks, or nil.
func (c *Comm) Labels() *fault.Labels { return c.job.labels.Subset(c.ids) }

// Members describes each rank.
func (c *Comm) Members() []plan.Member { return c.members }

// Settings are the communicator's.
func (c *Comm) Settings() *config.Config { return c.settings }

// Log is this rank's.
func (c *Comm) Log() *zap.Logger { return c.observer.log }

// SetFront names the package that the errors of a new communicator begin with.
func (c *Comm) SetFront(name string) { c.front = name }

// SetTimeout takes the place of HIER_TIMEOUT on this rank. Any goroutine may call it.
func (c *Comm) SetTimeout(timeout time.Duration) { c.monitor.failures.SetTimeout(timeout) }

// SetCallTimeout gives this rank's next collectives a timeout of their own, or with 0 the communicator's. Call it between calls.
func (c *Comm) SetCallTimeout(timeout time.Duration) { c.monitor.timeout = timeout }

// Fault is what has broken the communicator or will, if anything. Any goroutine may call it.
func (c *Comm) Fault() *fault.Fault { return c.monitor.failures.Limit() }

// Fail breaks the communicator on every rank. Peers may finish the rounds that this rank
// has finished, and no other. Any goroutine may call it.
func (c *Comm) Fail(f *fault.Fault) { c.monitor.failures.Revoke(f) }

// InCall reports whether a collective is in progress.
func (c *Comm) InCall() bool { return c.gate.inCall() }

// Closing reports whether Close has begun.
func (c *Comm) Closing() bool { return c.gate.closing.Load() }

// Abort is Fail for a cause that the program gives. Aborting the world aborts this rank's other communicators too.
func (c *Comm) Abort(cause error) {
	if c.Size() == 0 || c.Closing() {
		return
	}
	if cause == nil {
		cause = errors.New("no cause was given")
	}
	c.knowsOfFailure.Store(true)
	c.Fail(fault.New(fault.Aborted, c.rank, "aborted: %w", cause))
	if c.isWorld {
		for _, child := range c.job.openChildren() {
			child.Abort(cause)
		}
	}
}

// Close ends a call in progress, and releases the communicator once all that it has sent has arrived. Closing the world closes the job.
func (c *Comm) Close() (err error) {
	if c.Size() == 0 {
		return nil
	}
	c.closeOnce.Do(func() {
		if c.isWorld {
			err = c.job.close(c)
		} else {
			err = errors.Join(c.depart(), c.release())
			c.job.forget(c)
		}
	})
	return fault.InCall(c.front, "Close", err)
}

// depart tells the other ranks that this one closes the communicator, and waits until they have what it has sent.
func (c *Comm) depart() error {
	if c.stop(); c.knowsOfFailure.Load() { // that has ended all messages
		return nil
	}
	return c.group.AwaitDelivery(c.newFailure() == nil)
}

func (c *Comm) stop() {
	c.stopOnce.Do(func() {
		c.messages.stop()
		c.gate.close(c.monitor.Wake)
		c.Failures().Depart(c.departure())
	})
}

func (c *Comm) release() error {
	c.stop()
	defer c.messages.release()
	c.engine.Phases.Close()
	c.group.Leave() // from here on, the control plane leaves the segment alone
	c.engine.SetTransports(nil)
	c.engine.SetMulticast(nil)
	c.CloseGPULane()
	return errors.Join(c.segment.close(), c.next.release())
}

func (c *Comm) ranksWhere(belongs func(rank int) bool) (ranks []int) {
	for rank := range c.members {
		if belongs(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// NodeRanks lists the ranks on this rank's node.
func (c *Comm) NodeRanks() []int {
	return c.ranksWhere(func(rank int) bool { return c.members[rank].Node == c.members[c.rank].Node })
}

func (c *Comm) peer(rank int) *control.Peer { return c.job.Plane.Peer(c.ids[rank]) }

// subset returns the IDs and descriptions of some ranks.
func (c *Comm) subset(ranks []int) (ids []int, members []plan.Member) {
	for _, rank := range ranks {
		ids, members = append(ids, c.ids[rank]), append(members, c.members[rank])
	}
	return ids, members
}

func (c *Comm) allRanks() []int { return c.ranksWhere(func(int) bool { return true }) }
