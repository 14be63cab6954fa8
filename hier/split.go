package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/setup"
)

// A Level is what the ranks of a communicator from [Comm.SplitType] have in common.
type Level int

// The levels. On a node, the ranks that are not bound within one NUMA node, or
// one L3 cache, form a group together.
const (
	Node    Level = setup.Node    // they are on one node
	NUMA    Level = setup.NUMA    // they run on one NUMA node
	L3      Level = setup.L3      // they share an L3 cache
	Leaders Level = setup.Leaders // each has LocalRank 0; the other ranks get nil
)

// Split divides the communicator: ranks that give the same colour get a
// communicator of their own, in order of key and then of their rank here. A
// negative colour gives nil. Every rank must call Split.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	return asComm(c.core().Split(ctx, color, key))
}

// SplitType divides the communicator by where its ranks run, and keeps their
// order. Every rank must call it, with the same level.
func (c *Comm) SplitType(ctx context.Context, level Level) (*Comm, error) {
	return asComm(c.core().SplitType(ctx, int(level)))
}

// Dup returns a communicator of the same ranks, whose calls are independent of
// this one's. It has this one's settings, changed by opts. Every rank must call Dup.
func (c *Comm) Dup(ctx context.Context, opts ...Option) (*Comm, error) {
	return asComm(c.core().Dup(ctx, config.Collect(opts)))
}
