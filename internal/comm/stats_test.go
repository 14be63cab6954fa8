package comm_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
)

func TestStatsShowAWaitWhileItLasts(t *testing.T) {
	const long = 50 * time.Millisecond
	for _, layout := range []string{"2", "2x1"} {
		seen := make(chan hier.Stats)
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			data := make([]int, 5)
			for _, wait := range []func() error{
				func() error { return hier.Allreduce(ctx, c, data, data, hier.Sum) },
				func() error { return hier.SendRecv(ctx, c, data[:1], 1-c.Rank(), data[1:2], 1-c.Rank(), 0) },
			} {
				before := c.Stats()
				if c.Rank() == 0 {
					go func() {
						for c.Stats().Waited < before.Waited+long {
							time.Sleep(time.Millisecond)
						}
						seen <- c.Stats()
					}()
				} else if during := <-seen; during.Last.Collective != "allreduce" || during.Last.Count != 5 {
					return fmt.Errorf("during the call: %+v", during)
				}
				if err := wait(); err != nil {
					return err
				}
			}
			if s := c.Stats(); c.Rank() == 0 && (s.WaitedForArrival < long || s.Waited < s.WaitedForArrival+long) {
				return fmt.Errorf("afterwards: %+v", s)
			}
			return nil
		})
	}
}

func TestStatsNeverGoBack(t *testing.T) {
	hiertest.Run(t, "2x2", func(ctx context.Context, c *hier.Comm) (err error) {
		calling, stop := context.WithCancel(ctx)
		watched := make(chan error)
		go func() {
			var err error
			for last := c.Stats(); calling.Err() == nil; time.Sleep(10 * time.Microsecond) {
				s := c.Stats()
				if s.Calls < last.Calls || s.BytesSent < last.BytesSent || s.Waited < last.Waited {
					err = fmt.Errorf("%+v came after %+v", s, last)
				}
				last = s
			}
			watched <- err
		}()
		data := make([]int, 4000)
		for i := 0; i < 500 && err == nil; i++ {
			err = errors.Join(hier.Allreduce(ctx, c, data[:i], data[:i], hier.Sum),
				hier.AllreduceFunc(ctx, c, data[:1], data[:1], func(a, _ int) int { return a + 0*int(c.Stats().Calls) }))
		}
		stop()
		return errors.Join(err, <-watched)
	})
}

func TestNames(t *testing.T) {
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		_, splitErr := c.Split(ctx, c.Rank()-1, 0)
		second, dupErr := c.Dup(ctx)
		inner, innerErr := second.Dup(ctx)
		second.SetName(strings.Repeat("é", 100) + "x")
		c.SetName("all")
		shrunk, err := c.Shrink(ctx)
		if err != nil {
			return err
		}
		defer shrunk.Close()
		names := fmt.Sprint(inner.Name(), len(second.Name()), shrunk.Name())
		if second.SetName(""); names != "world.2.1128all" || second.Name() != "world.2" {
			return fmt.Errorf("the names are %s and %s", names, second.Name())
		}
		return errors.Join(splitErr, dupErr, innerErr)
	})
}
