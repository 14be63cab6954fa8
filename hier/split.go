package hier

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Level is what the ranks of a communicator from [Comm.SplitType] have in common.
type Level int

// The levels. On a node, the ranks that are not bound within one NUMA node, or
// one L3 cache, form a group together.
const (
	Node    Level = iota // they are on one node
	NUMA                 // they run on one NUMA node
	L3                   // they share an L3 cache
	Leaders              // each has LocalRank 0; the other ranks get nil
)

// A blueprint says what a new communicator will be.
type blueprint struct {
	ranks    []int // in the parent; none if this rank is left out
	settings *config.Config
	userLog  *zap.Logger
}

// Split divides the communicator: ranks that give the same colour get a
// communicator of their own, in order of key and then of their rank here. A
// negative colour gives nil. Every rank must call Split.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	return c.derive(ctx, call.Signature{Kind: call.Split}, nil, func(b *blueprint) error {
		type ballot struct{ color, key int64 }
		all, err := c.gatherBytes(raw.Bytes([]ballot{{int64(color), int64(key)}}))
		if err != nil || color < 0 {
			return err
		}
		ballots := raw.As[ballot](all)
		b.ranks = c.ranksWhere(func(rank int) bool { return ballots[rank].color == int64(color) })
		slices.SortStableFunc(b.ranks, func(x, y int) int { return cmp.Compare(ballots[x].key, ballots[y].key) })
		return nil
	})
}

// SplitType divides the communicator by where its ranks run, and keeps their
// order. Every rank must call it, with the same level.
func (c *Comm) SplitType(ctx context.Context, level Level) (*Comm, error) {
	check := func() error {
		if level < Node || level > Leaders {
			return c.invalid("%d is not a level: use Node, NUMA, L3 or Leaders", level)
		}
		return nil
	}
	return c.derive(ctx, call.Signature{Kind: call.SplitType, Root: int32(level)}, check, func(b *blueprint) error {
		me, seen := c.members[c.rank], map[int]bool{}
		b.ranks = c.ranksWhere(func(rank int) bool {
			other := c.members[rank]
			first := !seen[other.Node]
			seen[other.Node] = true
			if level == Leaders {
				return first && c.localRank == 0
			}
			return other.Node == me.Node && (level < NUMA || other.NUMA == me.NUMA) && (level < L3 || other.L3 == me.L3)
		})
		return nil
	})
}

// Dup returns a communicator of the same ranks, whose calls are independent of
// this one's. It has this one's settings, changed by opts. Every rank must call Dup.
func (c *Comm) Dup(ctx context.Context, opts ...Option) (*Comm, error) {
	options := gather(opts)
	var own *config.Config
	check := func() (err error) {
		if own, err = c.settings.ForDup(options); err != nil {
			return c.invalid("%w", err)
		}
		return nil
	}
	return c.derive(ctx, call.Signature{Kind: call.Dup}, check, func(b *blueprint) error {
		changes := config.Given{}
		for name := range options.Given {
			changes[name] = own.Given[name]
		}
		agreed, err := c.agree(changes.JobWide())
		if err != nil {
			return err
		}
		if b.settings, err = own.With(agreed); err != nil {
			return c.invalid("%w", err)
		}
		b.ranks, b.userLog = c.ranksWhere(func(int) bool { return true }), cmp.Or(options.Logger, b.userLog)
		return nil
	})
}

// derive is the call that makes a communicator. Check looks at this rank's
// arguments, and design, once all ranks are known to be in the call, fills in the blueprint.
func (c *Comm) derive(ctx context.Context, signature call.Signature, check func() error, design func(*blueprint) error) (*Comm, error) {
	var child *Comm
	err := c.call(ctx, signature.Kind, func() (err error) {
		if check != nil {
			if err := check(); err != nil {
				return err
			}
		}
		// The group exists before the opening, so that no member's message finds it missing.
		group := c.group.NewChild()
		b := blueprint{settings: c.settings, userLog: c.userLog}
		if err = c.exchange(signature, nil, nil); err == nil {
			err = design(&b)
		}
		if err != nil || len(b.ranks) == 0 {
			group.Leave()
		}
		if err == nil {
			child, err = c.build(signature.Kind, group, b)
		}
		return err
	})
	return child, err
}

func (c *Comm) build(kind call.Kind, group *control.Group, b blueprint) (*Comm, error) {
	if len(b.ranks) == 0 {
		if err := c.exchange(call.Signature{Kind: kind}, nil, nil); err != nil {
			return nil, err
		}
		return nil, c.tryVerbs(kind, nil, nil, b.settings)
	}
	worldRanks := make([]int, len(b.ranks))
	for i, rank := range b.ranks {
		worldRanks[i] = c.worldRanks[rank]
	}
	child := c.job.newComm(group, worldRanks, b.settings, b.userLog)
	child.network.ports = c.network.ports
	err := c.setUp(kind, func(ctx context.Context) error { return renumber(child.connect(ctx), b.ranks) })
	if err == nil {
		err = c.tryVerbs(kind, child, b.ranks, b.settings)
	}
	if err == nil && !c.job.adopt(child) {
		err = errClosing
	}
	if err != nil {
		_ = child.release() // the first error says more
		return nil, err
	}
	return child, nil
}

func (c *Comm) ranksWhere(belongs func(rank int) bool) (ranks []int) {
	for rank := range c.members {
		if belongs(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// gatherBytes is an Allgather inside another call.
func (c *Comm) gatherBytes(mine []byte) ([]byte, error) {
	all := make([]byte, c.Size()*len(mine))
	return all, c.exchange(call.Signature{Kind: call.Allgather, Type: kernel.Uint8, Count: int64(len(mine))}, all, mine)
}

// agree merges the settings that each rank brings.
func (c *Comm) agree(mine config.Given) (config.Given, error) {
	text, _ := json.Marshal(mine) // strings cannot fail
	longest := []int64{int64(len(text))}
	signature := call.Signature{Kind: call.Allreduce, Type: kernel.Int64, Op: kernel.Max, Count: 1}
	if err := c.exchange(signature, raw.Bytes(longest), raw.Bytes(longest)); err != nil {
		return nil, err
	}
	padding := slices.Repeat([]byte{' '}, int(longest[0])-len(text))
	all, err := c.gatherBytes(append(text, padding...))
	if err != nil {
		return nil, err
	}
	byRank := make([]config.Given, c.Size())
	for rank := range byRank {
		if err := json.Unmarshal(all[rank*int(longest[0]):][:longest[0]], &byRank[rank]); err != nil {
			return nil, err
		}
	}
	// Every rank finds the same disagreement, but only once its own gathering is done.
	c.monitor.round++
	return config.Agree(byRank)
}
