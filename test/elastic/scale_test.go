//go:build system

package elastic

import (
	"context"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

const scaleFormat = "Init took %d ms, and Shrink %d ms with %d control messages\n"

// scaleRank times Init from the last rank's call, and Shrink from the death of rank 17.
var scaleRank = testkit.Register("scale", func(ctx context.Context, _ []string) error {
	called := time.Now().UnixMilli()
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	times := []int64{called, time.Now().UnixMilli()}
	if err := hier.Allreduce(ctx, c, times, times, hier.Max); err != nil {
		return err
	}
	killed, sent := times[1]+1000, (*comm.Comm)(c).Path().Job.Plane.Sent()
	if c.Rank() == 17 {
		time.Sleep(time.Until(time.UnixMilli(killed)))
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	time.Sleep(time.Until(time.UnixMilli(killed)))
	if hier.Barrier(ctx, c) == nil {
		return fmt.Errorf("%w Barrier", errWrong)
	}
	if c, err = c.Shrink(ctx); err != nil {
		return err
	}
	defer c.Close()
	shrunk, sent := time.Now().UnixMilli(), (*comm.Comm)(c).Path().Job.Plane.Sent()-sent
	if shrunk, err = hier.AllreduceValue(ctx, c, shrunk, hier.Max); err != nil {
		return err
	}
	if sent, err = hier.AllreduceValue(ctx, c, sent, hier.Sum); err == nil && c.Rank() == 0 {
		fmt.Printf(scaleFormat, times[1]-times[0], shrunk-killed, sent)
	}
	return err
})

func TestShrinkGrowsWithTheRanks(t *testing.T) {
	var messages [2]int
	for i, layout := range []string{"8x8", "16x16"} {
		output := testkit.MustRun(t, nil, slices.Concat([]string{testkit.Build(t, "cmd/hiercoll"), "run", "--layout", layout, "--min-ranks", "2"}, scaleRank)...)
		line := testkit.Matches(`^(Init took .*\n)`, output)[0]
		if _, err := fmt.Sscanf(line, scaleFormat, new(int), new(int), &messages[i]); err != nil {
			t.Fatal(err)
		}
		t.Log(layout, line)
	}
	// The usual ratio is in docs/performance.md. If all ranks kept asking one, it would be 16.
	if messages[1] > 9*messages[0] {
		t.Errorf("four times the ranks send %d messages in place of %d", messages[1], messages[0])
	}
}
