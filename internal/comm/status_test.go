package comm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/control/status"
)

// checkStatus has rank 0 ask for the status of its job, while the others wait.
func checkStatus(ctx context.Context, c *hier.Comm, isRight func(*status.Job) bool) (err error) {
	if c.Rank() == 0 {
		jobs, _ := status.Ask(ctx)
		i := slices.IndexFunc(jobs, func(job *status.Job) bool { return job.Ranks[0].PID == os.Getpid() && len(job.Ranks) == c.Size() })
		if i < 0 {
			err = errors.New("status does not find the job")
		} else if !isRight(jobs[i]) {
			err = fmt.Errorf("%+v", jobs[i])
		}
	}
	return errors.Join(err, hier.Barrier(ctx, c))
}

func TestAListenerIsNoDeadlock(t *testing.T) {
	hiertest.Run(t, "3", func(ctx context.Context, c *hier.Comm) error {
		heard := make(chan error)
		go func() { heard <- hier.Recv(ctx, c, make([]int, 1), (c.Rank()+1)%c.Size(), 0) }()
		for range 3 {
			time.Sleep(100 * time.Millisecond)
			if err := hier.Barrier(ctx, c); err != nil {
				return err
			}
		}
		err := checkStatus(ctx, c, func(job *status.Job) bool {
			return !slices.ContainsFunc(job.Ranks, func(r status.Rank) bool { return r.Call == "Send or Recv" })
		})
		return errors.Join(err, hier.Send(ctx, c, []int{1}, (c.Rank()+c.Size()-1)%c.Size(), 0), <-heard)
	})
}

func TestLatenessCountsOnlyWhileItBlocks(t *testing.T) {
	for _, blocks := range []bool{false, true} {
		hiertest.Run(t, "3", func(ctx context.Context, c *hier.Comm) error {
			for range 6 {
				if c.Rank() == 2 {
					time.Sleep(50 * time.Millisecond)
				}
				r := hier.StartAllreduce(ctx, c, make([]int, 1), []int{1}, hier.Sum)
				for done := blocks; !done; done, _ = r.Test() {
					time.Sleep(time.Millisecond) // the program's work
				}
				if err := r.Wait(); err != nil {
					return err
				}
			}
			return checkStatus(ctx, c, func(job *status.Job) bool { return (job.Ranks[2].CameLast > 0) == blocks })
		})
	}
}
