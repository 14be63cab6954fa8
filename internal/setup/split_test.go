package setup_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// hasMembers checks a child's ranks, by their numbers in the world.
func hasMembers(ctx context.Context, world, child *hier.Comm, want []int) error {
	if child == nil && want == nil {
		return nil
	}
	got := make([]int, child.Size())
	if err := hier.Allgather(ctx, child, got, []int{world.Rank()}); err != nil || !slices.Equal(got, want) {
		return errors.Join(err, fmt.Errorf("the members are %v, not %v", got, want))
	}
	return ranks.Sum(ctx, child, 200_000)
}

func TestSplitOrdersByKeyAndKeepsTheHierarchy(t *testing.T) {
	hiertest.Run(t, "2x4", func(ctx context.Context, world *hier.Comm) error {
		color, key := []int{7, 1 << 40, 7, -1, 7, 7, 1 << 40, -5}[world.Rank()], []int{5, 0, -3, 0, 5, 0, 0, 0}[world.Rank()]
		child, err := world.Split(ctx, color, key)
		if err != nil {
			return err
		}
		if err := hasMembers(ctx, world, child, map[int][]int{7: {2, 5, 0, 4}, 1 << 40: {1, 6}}[color]); err != nil || color != 7 {
			return err
		}
		e, err := child.Explain(child.Stats().Last)
		if err != nil || e.Levels.Name != "node, network" || fmt.Sprint(e.Nodes[0].Ranks, child.LocalRank(), child.LocalSize()) != fmt.Sprint([]int{0, 2}, child.Rank()/2, 2) {
			return errors.Join(err, fmt.Errorf("local rank %d of %d in\n%v", child.LocalRank(), child.LocalSize(), e))
		}
		grandchild, err := child.Split(ctx, child.Rank()/2, 0)
		return errors.Join(err, child.Close(), hasMembers(ctx, world, grandchild, [][]int{{2, 5}, {0, 4}}[child.Rank()/2]))
	})
}

func TestSplitType(t *testing.T) {
	places := []host.Place{{NUMA: 0, L3: 0}, {NUMA: 0, L3: 1}, {NUMA: 1, L3: 2}, {NUMA: 0, L3: 0}, host.Unpinned, host.Unpinned, {NUMA: 0, L3: 0}}
	groups := map[hier.Level][][]int{
		hier.Node:    {{0, 1, 2, 3}, {4, 5, 6}},
		hier.NUMA:    {{0, 1, 3}, {2}, {4, 5}, {6}},
		hier.L3:      {{0, 3}, {1}, {2}, {4, 5}, {6}},
		hier.Leaders: {{0, 4}},
	}
	for _, shm := range []bool{true, false} {
		hiertest.Run(t, "4,3", func(ctx context.Context, world *hier.Comm) error {
			if world.LocalRank() != world.Rank()%4 || world.LocalSize() != 4-world.Rank()/4 {
				return fmt.Errorf("local rank %d of %d", world.LocalRank(), world.LocalSize())
			}
			for level := hier.Node; level <= hier.Leaders; level++ {
				var want []int
				if i := slices.IndexFunc(groups[level], func(g []int) bool { return slices.Contains(g, world.Rank()) }); i >= 0 {
					want = groups[level][i]
				}
				child, err := world.SplitType(ctx, level)
				if err := errors.Join(err, hasMembers(ctx, world, child, want)); err != nil {
					return fmt.Errorf("level %d: %w", level, err)
				}
			}
			return nil
		}, hier.WithSharedMemory(shm), func(o *config.Options) { o.Places = places })
	}
}

func TestDupsRunSideBySide(t *testing.T) {
	hiertest.Run(t, "2x2", func(ctx context.Context, world *hier.Comm) error {
		var running sync.WaitGroup
		errs := make([]error, 3)
		for i := range errs {
			c, err := world.Dup(ctx)
			if err != nil {
				return err
			}
			running.Go(func() {
				for n := 1; n < 500_000 && errs[i] == nil; n *= 3 {
					values := slices.Repeat([]int{i + 1}, n)
					if errs[i] = hier.Allreduce(ctx, c, values, values, hier.Sum); slices.Min(values) != 4*(i+1) || slices.Max(values) != 4*(i+1) {
						errs[i] = errors.Join(errs[i], errors.New("a wrong sum"))
					}
				}
			})
		}
		running.Wait()
		return errors.Join(errs...)
	})
}

func TestDupAgreesOnOptions(t *testing.T) {
	hiertest.Run(t, "3x1", func(ctx context.Context, world *hier.Comm) error {
		var opts []hier.Option
		if world.Rank() == 1 {
			opts = append(opts, hier.WithAlgorithm("All_Reduce", "Rabenseifner"))
		}
		c, err := world.Dup(ctx, opts...)
		if err := errors.Join(err, ranks.Sum(ctx, c, 10)); err != nil {
			return err
		}
		e, err := c.Explain(c.Stats().Last)
		if err == nil && e.Algorithm.Name != "rabenseifner" {
			err = fmt.Errorf("one rank's option did not reach this one:\n%v", e)
		}
		return err
	})
	ranks.Expect(t, ranks.Failures(t, "2,1", func(ctx context.Context, c *hier.Comm) error {
		return ranks.Second(c.Dup(ctx, hier.WithLeaders(1+c.Rank()/2)))
	}), hier.ErrMismatch, 2, `HIER_LEADERS is "1" on rank 0 but "2" on rank 2`)
}
