package elastic

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// gridRank is the loop of docs/recovery.md, with rows and columns that it never closes. It finishes once
// the file in its argument exists. On SIGTERM it exits with status 0, as a rank does whose machine is being taken away.
var gridRank = testkit.Register("grid", func(ctx context.Context, args []string) error {
	terminated := testkit.Notify(syscall.SIGTERM)
	go func() {
		<-terminated
		os.Exit(0)
	}()
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer func() { c.Close() }()
	fmt.Printf("ID %d has pid %d\n", c.IDs()[c.Rank()], os.Getpid())
	for g := (grid{gate: args[0]}); ; {
		next, err := g.work(ctx, c)
		if errors.Is(err, hier.ErrPeerFailed) || errors.Is(err, hier.ErrTimeout) {
			fmt.Println("failed:", err)
			next, err = c.Shrink(ctx)
		}
		if err != nil || next == nil {
			return err
		}
		c = next
	}
})

type grid struct {
	gate   string
	worlds int // how many the job has worked in
}

func (g *grid) work(ctx context.Context, c *hier.Comm) (*hier.Comm, error) {
	worlds, err := hier.AllreduceValue(ctx, c, g.worlds+1, hier.Max)
	if err != nil {
		return nil, err
	}
	g.worlds = worlds
	parts := []*hier.Comm{nil, nil, c}
	for i, colour := range []int{c.Rank() / 2, c.Rank() % 2} {
		if parts[i], err = c.Split(ctx, colour, 0); err != nil {
			return nil, err
		}
	}
	fmt.Printf("world %d: %v\n", g.worlds, c.IDs()) // all its ranks have that number by now
	for step := 0; ; step++ {
		for _, part := range parts {
			if err := checkSum(ctx, part, step); err != nil {
				return nil, err
			}
		}
		_, isShut := os.Stat(g.gate)
		open := map[bool]int{true: 1}[isShut == nil]
		if open, err = hier.AllreduceValue(ctx, c, open, hier.Max); err != nil {
			return nil, err
		} else if open > 0 {
			fmt.Printf("finished in %v\n", c.IDs())
			return nil, nil
		}
		if grown, err := c.Grow(ctx); grown != c {
			return grown, err
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// checkSum sums the IDs, and passes them round in a message.
func checkSum(ctx context.Context, c *hier.Comm, step int) error {
	ids, want, before := c.IDs(), 0, (c.Rank()+c.Size()-1)%c.Size()
	for _, id := range ids {
		want += id + step
	}
	data, got := slices.Repeat([]int{ids[c.Rank()] + step}, 1+step%3*10_000), []int{0}
	if err := hier.SendRecv(ctx, c, got, before, data[:1], (c.Rank()+1)%c.Size(), 0); err != nil {
		return err
	}
	if err := hier.Allreduce(ctx, c, data, data, hier.Sum); err != nil {
		return err
	}
	if slices.Min(data) != want || slices.Max(data) != want || got[0] != ids[before]+step {
		return fmt.Errorf("%w sum or message in %v", errWrong, ids)
	}
	return nil
}
