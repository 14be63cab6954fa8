package setup_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

var byMulticast = hier.WithAlgorithm("bcast", "multicast")

// multicastsFromEachRoot checks the results, and that the ranks together sent each message once.
func multicastsFromEachRoot(ctx context.Context, c *hier.Comm, seed int64) error {
	const count = 100_000
	for root := range c.Size() {
		want, got, before := ranks.Numbers(seed, root, count), make([]int64, count), c.Stats().BytesSent
		if c.Rank() == root {
			copy(got, want)
		}
		err := hier.Bcast(ctx, c, got, root)
		if err := errors.Join(err, ranks.Same("Bcast", got, want), sentOnce(ctx, c, before, 8*count)); err != nil {
			return fmt.Errorf("root %d: %w", root, err)
		}
	}
	return nil
}

func sentOnce(ctx context.Context, c *hier.Comm, before, bytes int64) error {
	sent, err := hier.AllreduceValue(ctx, c, c.Stats().BytesSent-before, hier.Sum)
	if err == nil && sent/bytes != 1 {
		return fmt.Errorf("%d bytes were sent for a message of %d", sent, bytes)
	}
	return err
}

func TestTheChildrenOfASplitMulticastSideBySide(t *testing.T) {
	hiertest.Run(t, "4,2,2", func(ctx context.Context, world *hier.Comm) error {
		color := []int{0, 1, 2, -1, 0, 1, 0, 1}[world.Rank()] // one rank is alone, and one is left out
		c, err := world.Split(ctx, color, -world.Rank())
		if err == nil && c != nil && c.Size() > 1 {
			err = multicastsFromEachRoot(ctx, c, int64(color))
		}
		if c != nil {
			defer c.Close()
		}
		return errors.Join(err, multicastsFromEachRoot(ctx, world, 3))
	}, byMulticast)
}

func TestShareFromMulticasts(t *testing.T) {
	hiertest.Run(t, "2,1,3", func(ctx context.Context, c *hier.Comm) error {
		want, before := ranks.Numbers(1, 0, 300_001), c.Stats().BytesSent
		got, err := hier.ShareFrom(ctx, c, want, 4)
		return errors.Join(err, ranks.Same("ShareFrom", got, want), hier.Free(got), sentOnce(ctx, c, before, 8*300_001))
	}, byMulticast)
}

func TestTheSurvivorsOfAShrinkMulticast(t *testing.T) {
	hiertest.Run(t, "4x1", ranks.ExceptOn(0, func(_ context.Context, c *hier.Comm) error { return c.Close() }, func(ctx context.Context, c *hier.Comm) error {
		next, err := c.Shrink(ctx)
		if err != nil {
			return err
		}
		defer next.Close()
		return multicastsFromEachRoot(ctx, next, 1)
	}), byMulticast)
}
