package hier_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// checkUneven makes a ReduceScatterV and then an AllgatherV, which together are an Allreduce.
func checkUneven[T hier.Number](ctx context.Context, c *hier.Comm, counts []int, inPlace, alloc bool, of func(int) T) (err error) {
	start, total := 0, 0
	for rank, count := range counts {
		if total += count; rank < c.Rank() {
			start = total
		}
	}
	memory, want := make([]T, 2*total), make([]T, total)
	if alloc {
		if memory, err = hier.Alloc[T](ctx, c, 2*total); err != nil {
			return err
		}
		defer hier.Free(memory) //nolint:errcheck // TestAllocAndFree checks it
	}
	whole, own := memory[:total], memory[total:][:counts[c.Rank()]]
	if inPlace {
		own = whole[start:][:len(own)]
	}
	for i := range whole {
		whole[i], want[i] = of((i+c.Rank())%7/6*(1+i%13)), of((c.Size()+i%7)/7*(1+i%13))
	}
	for _, run := range []func() error{
		func() error { return hier.ReduceScatterV(ctx, c, own, whole, counts, hier.Sum) },
		func() error { return hier.AllgatherV(ctx, c, whole, own, counts) },
	} {
		before := c.Stats()
		if err := errors.Join(run(), checkCost(c, before, c.Stats().Last)); err != nil {
			return err
		}
	}
	return ranks.Same(fmt.Sprint(counts), whole, want)
}

func TestUnevenBlocksMatchANaiveSum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := drawWorld(t)
		seed, edges := rapid.Uint64().Draw(t, "seed"), rapid.SliceOfN(rapid.SampledFrom(w.Edges), 2, 2).Draw(t, "edges")
		mustSucceed(t, w, func(ctx context.Context, c *hier.Comm) (err error) {
			random := rand.New(rand.NewPCG(seed, 0))
			for _, edge := range edges {
				counts := make([]int, c.Size())
				for rank := range counts {
					counts[rank] = pick(random, random.IntN(3), 1+random.IntN(1+edge/4/c.Size()), 1+edge/4/c.Size())
				}
				counts[random.IntN(c.Size())] += pick(random, 0, edge/4)
				inPlace, alloc := random.IntN(2) == 0, random.IntN(2) == 0
				if random.IntN(3) == 0 {
					err = errors.Join(err, checkUneven(ctx, c, counts, inPlace, alloc, func(x int) hier.BFloat16 { return hier.NewBFloat16(float32(x)) }))
				} else {
					err = errors.Join(err, checkUneven(ctx, c, counts, inPlace, alloc, func(x int) float32 { return float32(x) }))
				}
			}
			return err
		})
	})
}

func TestAllgatherVSendsEachBlockOnceToEachOtherNode(t *testing.T) {
	counts := []int{3_000_000, 1, 0, 40_000, 7, 500_001}
	const total = 3_540_009
	for layout, nodes := range map[string]int64{"6x1": 6, "3x2": 3, "1,3,2:cyclic": 3} {
		var sent atomic.Int64
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			before := c.Stats()
			err := hier.AllgatherV(ctx, c, make([]byte, total), make([]byte, counts[c.Rank()]), counts)
			sent.Add(costSince(c, before).BytesSent)
			return errors.Join(err, ranks.Second(c.Explain(c.Stats().Last)))
		})
		// The rest is signatures and the check of the counts.
		if extra := sent.Load() - (nodes-1)*total; extra < 0 || extra > 2<<10 {
			t.Errorf("%s: %d bytes crossed the network beside the blocks", layout, extra)
		}
	}
}

func TestCountsToExplainAreChecked(t *testing.T) {
	for want, what := range map[string]hier.Call{
		"one for each of the 3 ranks": {Collective: "allgatherv", Counts: "1,2"},
		`rank 1 is "x"`:               {Collective: "allgatherv", Counts: "1,x,2"},
		`rank 1 is ""`:                {Collective: "allgatherv", Counts: "1,,2"},
		"too long to explain":         {Collective: "allgatherv", Counts: "1000000000000,1,1"},
		"use 0 or more":               {Collective: "reducescatterv", Counts: "1,-1,2"},
		"only allgatherv":             {Collective: "allgather", Counts: "1,1,2"},
	} {
		testkit.Contains(t, fmt.Sprint(ranks.Second(hier.Predict("3", what))), want)
	}
	e, err := hier.Predict("3x1", hier.Call{Collective: "allgatherv", Counts: " [3, 0 7] "})
	if err != nil || e.Call.Counts != "3,0,7" || e.Call.Count != 7 {
		t.Errorf("got %+v, %v", e, err)
	}
}

func TestTheRankWithOddCountsIsNamed(t *testing.T) {
	for text, odd := range map[string]struct {
		own    int
		counts []int
	}{"counts[2] is 3": {4, []int{1, 2, 3}}, "the counts must agree": {3, []int{2, 1, 3}}} {
		for _, reduces := range []bool{false, true} {
			ranks.Expect(t, ranks.Failures(t, "2,1", func(ctx context.Context, c *hier.Comm) error {
				own, whole, counts := make([]int, 1+c.Rank()), make([]int, 6), []int{1, 2, 3}
				if c.Rank() == 2 {
					own, counts = make([]int, odd.own), odd.counts
				}
				if reduces {
					return hier.ReduceScatterV(ctx, c, own, whole, counts, hier.Sum)
				}
				return hier.AllgatherV(ctx, c, whole, own, counts)
			}), hier.ErrMismatch, 2, text)
		}
	}
}
