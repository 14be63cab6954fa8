package resize_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// hasIDs checks a communicator's ranks, by what it says and by what they send.
func hasIDs(ctx context.Context, c *hier.Comm, want ...int) error {
	sent := make([]int, c.Size())
	if err := hier.Allgather(ctx, c, sent, c.IDs()[c.Rank():][:1]); err != nil {
		return err
	}
	if !slices.Equal(sent, want) || !slices.Equal(c.IDs(), want) {
		return fmt.Errorf("the ranks are %v and say %v, not %v", c.IDs(), sent, want)
	}
	return nil
}

// shrinksTo shrinks c, checks the result, and closes that.
func shrinksTo(ctx context.Context, c *hier.Comm, want []int, opts ...hier.Option) error {
	shrunk, err := c.Shrink(ctx, opts...)
	if err != nil {
		return err
	}
	return errors.Join(hasIDs(ctx, shrunk, want...), shrunk.Close())
}

func failsWith(err, kind error, text string) error {
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("wanted %q with %q, and got: %w", kind.Error(), text, err)
	}
	return nil
}

func TestShrinkOfAHealthyWorldKeepsAllAndTakesItsPlace(t *testing.T) {
	hiertest.Run(t, "2x2", func(ctx context.Context, old *hier.Comm) error {
		child, err := old.Dup(ctx)
		if err != nil {
			return err
		}
		c, err := old.Shrink(ctx, hier.WithSharedMemory(false))
		if err != nil {
			return err
		}
		if err := errors.Join(failsWith(hier.Barrier(ctx, old), hier.ErrClosed, "Shrink"), old.Close(), hasIDs(ctx, child, 0, 1, 2, 3), hasIDs(ctx, c, 0, 1, 2, 3)); err != nil {
			return err
		}
		if sent := c.Stats().BytesSent; sent == 0 {
			return errors.New("the option had no effect")
		}
		return errors.Join(c.Close(), failsWith(hier.Barrier(ctx, child), hier.ErrClosed, ""))
	})
}

func TestShrinkLeavesOutRanksThatClose(t *testing.T) {
	for layout, leavers := range map[string][]int{"2": {0}, "2x3": {0, 1, 2}, "3x2": {1, 2, 5}, "2x4": {0, 1, 2, 3, 4, 5, 7}} {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			if slices.Contains(leavers, c.Rank()) {
				return nil
			}
			return shrinksTo(ctx, c, slices.DeleteFunc(c.IDs(), func(id int) bool { return slices.Contains(leavers, id) }))
		})
	}
}

func TestShrinkEndsTheCallsThatWaitForIt(t *testing.T) {
	for _, layout := range []string{"3", "3x1"} {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) (err error) {
			pending := hier.StartRecv(ctx, c, []int{0}, hier.AnySource, 9)
			switch c.Rank() {
			case 1:
				err = failsWith(hier.Barrier(ctx, c), hier.ErrPeerFailed, "called Shrink")
			case 2:
				err = failsWith(hier.Recv(ctx, c, []int{0}, 0, 0), hier.ErrPeerFailed, "called Shrink")
			}
			if err = errors.Join(err, shrinksTo(ctx, c, []int{0, 1, 2})); pending.Wait() == nil {
				return errors.New("a receive succeeded that nobody sent to")
			}
			return err
		})
	}
}

func TestShrinkSpoilsNoCallThatCameBeforeIt(t *testing.T) {
	hiertest.Run(t, "2x2", func(ctx context.Context, c *hier.Comm) (err error) {
		for range 20 {
			data := make([]int, 50_000)
			if c.Rank() == 0 {
				err = errors.Join(hier.Send(ctx, c, []int{7}, 3, 0), hier.Send(ctx, c, []int{7}, 1, 0))
			}
			request := hier.StartAllreduce(ctx, c, data, data, hier.Sum)
			if c.Rank()%2 == 1 {
				time.Sleep(2 * time.Millisecond)
				err = hier.Recv(ctx, c, []int{0}, 0, 0)
			}
			next, shrinkErr := c.Shrink(ctx)
			if c = next; errors.Join(err, shrinkErr, request.Wait()) != nil {
				return errors.Join(err, shrinkErr, request.Wait())
			}
		}
		return c.Close()
	})
}

func TestAChildShrinksAlone(t *testing.T) {
	hiertest.Run(t, "2x3", func(ctx context.Context, world *hier.Comm) error {
		half, err := world.Split(ctx, world.Rank()%2, -world.Rank())
		if err != nil {
			return err
		}
		if world.Rank() == 2 {
			half.Abort(errors.New("enough"))
			err = half.Close()
		} else {
			err = shrinksTo(ctx, half, [][]int{{4, 0}, {5, 3, 1}}[world.Rank()%2])
		}
		return errors.Join(err, hasIDs(ctx, world, 0, 1, 2, 3, 4, 5))
	})
}

func TestMemoryOutlivesShrink(t *testing.T) {
	hiertest.Run(t, "3", func(ctx context.Context, c *hier.Comm) error {
		own, err := hier.Alloc[int](ctx, c, 100_000)
		shared, shareErr := hier.ShareFrom(ctx, c, []int{42}, 0)
		defer func() { _, _ = hier.Free(own), hier.Free(shared) }()
		if err = errors.Join(err, shareErr); err != nil || c.Rank() == 0 {
			return err
		}
		own[99_999] = c.Rank()
		if c, err = c.Shrink(ctx); err != nil {
			return err
		}
		defer c.Close()
		if err = hier.Allreduce(ctx, c, own, own, hier.Sum); err == nil && (own[99_999] != 3 || shared[0] != 42 || !c.Stats().Last.Alloc) {
			return fmt.Errorf("got %d and %d, by %+v", own[99_999], shared[0], c.Stats().Last)
		}
		return err
	})
}

const briefly = 300 * time.Millisecond

func TestAnAbsentRankIsLeftOutAndToldSo(t *testing.T) {
	for _, absent := range []int{0, 2} {
		var others sync.WaitGroup
		others.Add(2)
		hiertest.Run(t, "2,1", func(ctx context.Context, c *hier.Comm) error {
			if c.Rank() != absent {
				defer others.Done()
				return shrinksTo(ctx, c, slices.Delete(c.IDs(), absent, absent+1), hier.WithTimeout(briefly), ranks.Quiet)
			}
			others.Wait() // they have even closed the job
			_, err := c.Shrink(ctx)
			return failsWith(err, hier.ErrTimeout, "it was left out: 2 of the 3 ranks")
		}, ranks.Quiet)
	}
}

func TestARankThatIsHeldUpByAnAbsentOneIsKept(t *testing.T) {
	var others sync.WaitGroup
	others.Add(3)
	hiertest.Run(t, "2x2", func(ctx context.Context, c *hier.Comm) error {
		other, err := c.Dup(ctx)
		if err != nil || c.Rank() == 1 {
			others.Wait()
			return err
		}
		defer others.Done()
		if c.Rank() == 0 {
			err = failsWith(hier.Recv(ctx, other, []int{0}, 1, 0), hier.ErrTimeout, "call Shrink too")
		}
		return errors.Join(err, shrinksTo(ctx, c, []int{0, 2, 3}, hier.WithTimeout(briefly)))
	}, ranks.Quiet)
}

func TestHalfOfTheLivingCannotGoOnButMayTryAgain(t *testing.T) {
	var failed sync.WaitGroup
	failed.Add(2)
	hiertest.Run(t, "2x2", func(ctx context.Context, c *hier.Comm) (err error) {
		if c.Rank() >= 2 {
			_, err = c.Shrink(ctx, hier.WithTimeout(briefly))
			err = failsWith(err, hier.ErrPeerFailed, "there is no majority: only 2 of the 4 ranks")
			failed.Done()
		}
		failed.Wait()
		return errors.Join(err, shrinksTo(ctx, c, []int{0, 1, 2, 3}))
	}, ranks.Quiet)
}

func TestShrinkEndsWithItsContextAndWithClose(t *testing.T) {
	var waiting sync.WaitGroup
	waiting.Add(2)
	hiertest.Run(t, "3", func(ctx context.Context, c *hier.Comm) (err error) {
		switch limited, cancel := context.WithTimeout(ctx, 20*time.Millisecond); c.Rank() {
		case 0:
			_, err = c.Shrink(limited)
			err = failsWith(err, context.DeadlineExceeded, "Shrink")
			cancel()
			waiting.Done()
		case 1:
			defer cancel()
			context.AfterFunc(limited, func() { _ = c.Close() })
			_, err = c.Shrink(ctx)
			err = errors.Join(failsWith(err, hier.ErrClosed, "Shrink"), c.Close())
			waiting.Done()
			return err
		default:
			cancel()
		}
		waiting.Wait()
		return errors.Join(err, shrinksTo(ctx, c, []int{0, 2}))
	})
}

func TestBadOptionsLoseNothing(t *testing.T) {
	hiertest.Run(t, "2x1", func(ctx context.Context, c *hier.Comm) error {
		_, unfit := c.Shrink(ctx, hier.WithNode("elsewhere"))
		_, conflict := c.Shrink(ctx, hier.WithLeaders(1+c.Rank()))
		return errors.Join(failsWith(unfit, hier.ErrInvalid, "HIER_NODE cannot change"), failsWith(conflict, hier.ErrMismatch, "HIER_LEADERS"), shrinksTo(ctx, c, []int{0, 1}))
	})
	var none *hier.Comm
	_, shrinkErr := none.Shrink(t.Context())
	_, growErr := none.Grow(t.Context())
	if err := errors.Join(failsWith(shrinkErr, hier.ErrInvalid, "nil"), failsWith(growErr, hier.ErrInvalid, "nil")); err != nil || none.IDs() != nil {
		t.Error(err)
	}
}

func openJob() []hier.Option {
	return []hier.Option{hier.WithSetting("HIER_JOIN", "@join-"+rand.Text()), hier.WithToken(rand.Text()), ranks.Quiet}
}

func join(ctx context.Context, job []hier.Option, more ...hier.Option) (*hier.Comm, error) {
	return hier.Init(ctx, slices.Concat(job, []hier.Option{hier.WithSetting("HIER_RANK", " New")}, more)...)
}

// growTo calls Grow until the world has a size.
func growTo(ctx context.Context, c *hier.Comm, size int, opts ...hier.Option) (_ *hier.Comm, err error) {
	for ; err == nil && c.Size() < size; time.Sleep(time.Millisecond) {
		c, err = c.Grow(ctx, opts...)
	}
	return c, err
}

func TestNewRanksJoinAfterRankZeroHasGone(t *testing.T) {
	job := openJob()
	finish := func(ctx context.Context, c *hier.Comm, localSize int) error {
		c, err := growTo(ctx, c, 5, hier.WithAlgorithm("allreduce", "ring"))
		if err != nil {
			return err
		}
		data := make([]int, 100_000)
		if err = errors.Join(hier.Allreduce(ctx, c, data, data, hier.Sum), hasIDs(ctx, c, 1, 2, 3, 4, 5)); err == nil && c.LocalSize() != localSize {
			err = fmt.Errorf("%d ranks are on the node, not %d", c.LocalSize(), localSize)
		}
		return errors.Join(err, c.Close())
	}
	var joiners sync.WaitGroup
	defer joiners.Wait()
	hiertest.Run(t, "2,1", func(ctx context.Context, c *hier.Comm) (err error) {
		if c.Rank() == 0 {
			return nil
		} else if c, err = c.Shrink(ctx); err != nil {
			return err
		}
		for _, node := range [][]string{{"0"}, {"far", "far"}}[c.Rank()] {
			joiners.Go(func() {
				joined, err := join(ctx, job, hier.WithNode(node))
				if err == nil {
					err = finish(ctx, joined, 2)
				}
				if err != nil {
					t.Error("a new rank:", err)
				}
			})
		}
		return finish(ctx, c, 2-c.Rank())
	}, job...)
}

func TestASingleRankGrows(t *testing.T) {
	job := openJob()
	c, err := hier.Init(t.Context(), append(job, hier.WithRank(0, 1, ""))...)
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error)
	go func() {
		joined, err := join(t.Context(), job)
		done <- errors.Join(err, hasIDs(t.Context(), joined, 0, 1), joined.Close())
	}()
	c, err = growTo(t.Context(), c, 2)
	if err := errors.Join(err, hasIDs(t.Context(), c, 0, 1), c.Close(), <-done); err != nil {
		t.Error(err)
	}
}

func TestGrowWithNobodyWaitingIsOneCall(t *testing.T) {
	hiertest.Run(t, "2x1", func(ctx context.Context, c *hier.Comm) error {
		before := c.Stats().Messages
		if same, err := c.Grow(ctx); same != c || c.Stats().Messages != before+1 {
			return errors.Join(err, fmt.Errorf("it sent %d messages", c.Stats().Messages-before))
		}
		child, err := c.Dup(ctx)
		_, childErr := child.Grow(ctx)
		return errors.Join(err, failsWith(childErr, hier.ErrInvalid, "only the world can grow"))
	}, openJob()...)
}

func TestUnfitRanksAreRefusedAndTheJobIsUnharmed(t *testing.T) {
	t.Parallel()
	job := openJob()
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		if c.Rank() == 0 {
			limited, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			_, impatient := join(limited, job)
			_, stranger := join(ctx, job, hier.WithToken("a guess"))
			_, different := join(ctx, job, hier.WithSharedMemory(false))
			_, lost := join(ctx, job[1:])
			_, open := join(ctx, job[:1])
			_, unsure := hier.Init(ctx, job...)
			_, early := join(ctx, openJob(), hier.WithTimeout(20*time.Millisecond))
			if err := errors.Join(
				failsWith(impatient, context.DeadlineExceeded, ""), failsWith(stranger, hier.ErrInvalid, "HIER_TOKEN"),
				failsWith(different, hier.ErrMismatch, `HIER_SHM is "off" on the new rank`), failsWith(lost, hier.ErrInvalid, "HIER_JOIN is not set"),
				failsWith(open, hier.ErrInvalid, "anyone could join"), failsWith(unsure, hier.ErrInvalid, "set it to new"),
				failsWith(early, hier.ErrTimeout, "no rank of a job answers"),
			); err != nil {
				return err
			}
		}
		same, err := c.Grow(ctx)
		return errors.Join(err, hasIDs(ctx, same, 0, 1))
	}, job...)
}
