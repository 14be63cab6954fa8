//go:build system

package test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// connectingRank spends its time making links, until it gets SIGUSR1.
var connectingRank = withTimeout("connecting", 0, func(ctx context.Context, c *hier.Comm) (err error) {
	enough := testkit.Notify(syscall.SIGUSR1)
	fmt.Println("connecting")
	for ends := 0; ends == 0 && err == nil; {
		child, splitErr := c.Split(ctx, 0, 0)
		sent := hier.SendRecv(ctx, child, []int{0}, (c.Rank()+2)%3, []int{0}, (c.Rank()+1)%3, 0)
		ends, err = hier.AllreduceValue(ctx, child, len(enough), hier.Max)
		err = errors.Join(splitErr, sent, err, child.Close())
	}
	return err
})

func TestJobsGoOnAfterAPauseLongerThanAnyDeadline(t *testing.T) {
	t.Parallel()
	var jobs []testkit.Job
	for i := range 60 {
		ranks := testkit.StartRanks(t, []string{"3", "3x1", "2,1", "3x1"}[i%4], nil, connectingRank...)
		ranks.Await("connecting")
		time.Sleep(time.Duration(20_000+rand.IntN(20_000)) * time.Microsecond)
		ranks[i%2].Signal(syscall.SIGSTOP)
		ranks[2].Signal(syscall.SIGSTOP)
		jobs = append(jobs, ranks)
	}
	time.Sleep(32 * time.Second)
	for _, ranks := range jobs {
		ranks.Signal(syscall.SIGCONT)
		ranks.Signal(syscall.SIGUSR1)
		ranks.Ends(0)
	}
}

// closingRank leaves rank 1 more notices to read than its sockets hold, while that is stopped.
var closingRank = withTimeout("closing", 0, func(ctx context.Context, c *hier.Comm) (err error) {
	dups := make([]*hier.Comm, 400)
	for i := 0; i < len(dups) && err == nil; i++ {
		dups[i], err = c.Dup(ctx)
	}
	if err = errors.Join(err, hier.Barrier(ctx, c)); err != nil {
		return err
	}
	if c.Rank() == 1 {
		fmt.Println("stopping")
		stopSelf()
		err = hier.Barrier(ctx, c)
		for _, dup := range dups {
			if heard := hier.Barrier(ctx, dup); !errors.Is(heard, hier.ErrPeerFailed) {
				err = errors.Join(err, errors.New("an abort went unheard"), heard)
			}
		}
		return errors.Join(err, hier.Barrier(ctx, c))
	}
	time.Sleep(time.Second)
	for _, dup := range dups {
		dup.Abort(fmt.Errorf("%4000s", "a long cause"))
	}
	return errors.Join(hier.Barrier(ctx, c), hier.Barrier(ctx, c))
})

func TestARankWhoseLinkFilledUpWhileItWasStoppedHearsEverything(t *testing.T) {
	t.Parallel()
	var jobs []testkit.Job
	for _, layout := range []string{"2", "2x1"} {
		jobs = append(jobs, testkit.StartRanks(t, layout, nil, closingRank...))
		jobs[len(jobs)-1][1].Await("stopping")
	}
	time.Sleep(30 * time.Second)
	for _, ranks := range jobs {
		ranks[1].Signal(syscall.SIGCONT)
		ranks.Ends(0)
	}
}
