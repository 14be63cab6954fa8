package hier

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// A Comm is a communicator: a group of ranks that make collective calls together.
//
// A nil Comm, which [Comm.Split] returns to ranks that it leaves out, has size 0 and rank -1.
type Comm struct {
	job      *job
	group    *control.Group
	settings *config.Config

	rank                 int
	localRank, localSize int
	worldRanks           []int
	members              []plan.Member

	gate    gate
	newest  atomic.Pointer[Request] // nil if every request has ended
	monitor monitor
	post    post
	dealing *dealer // nil until a call needs it
	engine
	observer

	closeOnce sync.Once
}

func (j *job) newComm(group *control.Group, worldRanks []int, settings *config.Config, userLog *zap.Logger) *Comm {
	c := &Comm{job: j, group: group, settings: settings, worldRanks: worldRanks, rank: slices.Index(worldRanks, j.Rank)}
	self := j.Mesh.Peers[j.Rank]
	for rank, worldRank := range worldRanks {
		peer := j.Mesh.Peers[worldRank]
		c.members = append(c.members, peer.Member)
		if rank == c.rank {
			c.localRank = c.localSize
		} else if peer.Process == self.Process {
			c.waiter.Goroutines = true
		}
		if peer.Node == self.Node {
			c.localSize++
		}
	}
	c.observer.init(userLog, settings.Log, j.Rank)
	c.monitor.init(c)
	c.waiter.Monitor, c.waiter.Backoff.UnderQuota = &c.monitor, j.rationed
	group.Start(worldRanks, &c.monitor)
	return c
}

// Rank is this process's number in the communicator, from 0.
func (c *Comm) Rank() int {
	if c == nil {
		return -1
	}
	return c.rank
}

// Size is the number of ranks.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return len(c.members)
}

// LocalRank is this rank's number among the communicator's ranks on its node.
// Turning shared memory off does not change it.
func (c *Comm) LocalRank() int {
	if c == nil {
		return -1
	}
	return c.localRank
}

// LocalSize is the number of the communicator's ranks on this node.
func (c *Comm) LocalSize() int {
	if c == nil {
		return 0
	}
	return c.localSize
}

// Abort fails the communicator on every rank: calls in progress and later ones
// return an error that is [ErrPeerFailed], names this rank and quotes cause. It
// may be called from any goroutine, and does not end the process.
//
// Aborting the world also aborts this rank's communicators that were made from it.
func (c *Comm) Abort(cause error) {
	if c.Size() == 0 || c.gate.closing.Load() {
		return
	}
	if cause == nil {
		cause = errors.New("no cause was given")
	}
	// Peers may finish the calls that this rank has finished, and no other.
	c.group.PublishOwn(fault.New(fault.Aborted, c.rank, "aborted: %w", cause))
	if c == c.job.world {
		for _, child := range c.job.openChildren() {
			child.Abort(cause)
		}
	}
}

// Close releases the communicator, and ends a call in progress with [ErrClosed].
// Closing the world closes every communicator made from it.
//
// Close waits for no other rank, and may be called again. The others' calls fail
// only if they still needed this rank.
func (c *Comm) Close() (err error) {
	if c.Size() == 0 {
		return nil
	}
	c.closeOnce.Do(func() {
		if c == c.job.world {
			err = c.job.close()
		} else {
			err = c.release()
			c.job.forget(c)
		}
	})
	if err != nil {
		return fmt.Errorf("hier: Close: %w", err)
	}
	return nil
}

func (c *Comm) release() error {
	defer c.stopOffice()()
	c.gate.close(c.monitor.Wake)
	c.group.Depart(c.departure().At(c.group.Started.Load() + 1))
	c.monitor.stop()
	c.group.Leave() // from here on, the mesh leaves the segment alone
	return c.engine.close()
}

func (c *Comm) departure() *fault.Fault {
	return fault.New(fault.Left, c.rank, "it closed the communicator (%s) without making this call; "+
		"all ranks must make the same calls before Close", c.job.Mesh.Describe(c.job.Rank))
}

// exchange runs one round of the communicator: an opening, and the data of the signature if it has any.
func (c *Comm) exchange(signature call.Signature, dst, src []byte) error {
	return c.runRound(c.planFor(signature, &c.settings.Values), dst, src)
}

func (c *Comm) runRound(p *plan.Plan, dst, src []byte) error {
	round := c.group.Started.Load() + 1
	if err := c.monitor.begin(round, &p.Signature); err != nil {
		return err
	}
	sys.StoreRelease(&c.group.Started, round)
	return c.run(round, p, dst, src)
}
