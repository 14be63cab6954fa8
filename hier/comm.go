package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
)

// A Comm is a communicator: a group of ranks that make collective calls together.
//
// A nil Comm, which [Comm.Split] returns to ranks that it leaves out, has size 0 and rank -1.
type Comm comm.Comm

func (c *Comm) core() *comm.Comm { return (*comm.Comm)(c) }

func asComm(c *comm.Comm, err error) (*Comm, error) { return (*Comm)(c), front.Error(err) }

// Init joins this process to its job, and returns the communicator of all ranks:
// the world. It finds its rank from the launcher or from HIER_RANK, HIER_SIZE and
// HIER_ADDR. With neither, the world has one rank. With HIER_RANK=new it waits
// until a running job admits it: see [Comm.Grow].
//
// The context bounds Init alone.
func Init(ctx context.Context, opts ...Option) (*Comm, error) {
	return asComm(comm.Init(ctx, config.Collect(opts)))
}

// Rank is this process's number in the communicator, from 0.
func (c *Comm) Rank() int { return c.core().Rank() }

// Size is the number of ranks.
func (c *Comm) Size() int { return c.core().Size() }

// LocalRank is this rank's number among the communicator's ranks on its node.
// Turning shared memory off does not change it.
func (c *Comm) LocalRank() int { return c.core().Path().LocalRank }

// LocalSize is the number of the communicator's ranks on this node.
func (c *Comm) LocalSize() int { return len(c.core().Path().NodeRanks) }

// Abort fails the communicator on every rank: calls in progress and later ones
// return an error that is [ErrPeerFailed], names this rank and quotes cause. It
// may be called from any goroutine, and does not end the process.
//
// Aborting the world also aborts this rank's communicators that were made from it.
func (c *Comm) Abort(cause error) { c.core().Abort(cause) }

// Close releases the communicator, and ends a call in progress with [ErrClosed].
// Closing the world closes every communicator made from it.
//
// Close waits for no other rank's call, and may be called again. The others' calls fail only if they still needed this rank.
// It does wait until other hosts have taken the data that this rank has sent, and fails if they have not by the timeout.
func (c *Comm) Close() error { return front.Error(c.core().Close()) }
