package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/config"
)

// IDs gives each rank's lasting number in the job: its rank at [Init], or a fresh one
// if it joined later. No number is used twice. A rank's own is IDs()[Rank()].
func (c *Comm) IDs() []int { return c.core().IDs() }

// Shrink returns a communicator of the ranks that are left, in their old order. Every
// surviving rank calls it, on a broken communicator or a healthy one, and all get the same ranks.
//
// The result takes c's place. It has c's settings, changed by opts, and it is the world if c was.
// Shrink closes c, and no other communicator. Memory from [Alloc] and [Share] stays valid.
//
// Ranks that have died or closed c are left out at once. One that is stopped or does
// not call Shrink is left out after HIER_TIMEOUT, or after the time of [WithTimeout] in opts.
// If it calls Shrink later, it gets [ErrTimeout]. A silent host is left out after HIER_HOST_TIMEOUT.
// The ranks that go on must be a majority of those that are not proved dead. Shrink keeps trying for one until
// its timeout, and then fails with [ErrPeerFailed]. So of two sides that cannot reach each other, one at most goes on.
//
// After a failure, a call on another communicator that waits for a rank in Shrink fails with [ErrPeerFailed], so that its rank can come too.
//
// After an error, c is broken and still open: call Shrink again, or Close.
func (c *Comm) Shrink(ctx context.Context, opts ...Option) (*Comm, error) {
	return asComm(c.core().Shrink(ctx, config.Collect(opts)))
}

// Grow admits the processes that wait in [Init] to join the job, as ranks after the present ones.
// Every rank of the world calls it. The ranks need HIER_JOIN and HIER_TOKEN, and a new process
// needs the same and HIER_RANK=new. `hiercoll run --max-replacements` sets all that.
//
// If none waits, Grow returns c, at the cost of one small collective. Otherwise the result takes
// c's place as that of [Comm.Shrink] does, and Init returns it in the new processes.
//
// An error breaks c, as in any other call. The next Shrink may then hold some of the new ranks.
func (c *Comm) Grow(ctx context.Context, opts ...Option) (*Comm, error) {
	return asComm(c.core().Grow(ctx, config.Collect(opts)))
}
