package hier_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
)

const listenerTimeout = time.Second

func TestAReceiveThatNobodyWaitsForDoesNotTimeOut(t *testing.T) {
	t.Parallel()
	hiertest.Run(t, "2", func(ctx context.Context, world *hier.Comm) error {
		c, err := world.Dup(ctx, hier.WithTimeout(listenerTimeout))
		if err != nil {
			return err
		}
		var signals []*hier.Request
		if c.Rank() == 1 {
			signals = append(signals, hier.StartRecv(ctx, c, []int{0}, 0, 0), hier.StartRecv(ctx, c, []int{0}, hier.AnySource, 1))
		}
		for range 25 {
			if signals != nil {
				_, _ = signals[1].Test()
			}
			time.Sleep(listenerTimeout / 10)
			if err := hier.Barrier(ctx, world); err != nil {
				return err
			}
		}
		if c.Rank() == 0 {
			return errors.Join(hier.Send(ctx, c, []int{1}, 1, 0), hier.Send(ctx, c, []int{1}, 1, 1))
		}
		return errors.Join(signals[0].Wait(), signals[1].Wait())
	})
}

func TestEveryWayOfWaitingForAReceiveTimesOut(t *testing.T) {
	for name, await := range map[string]func(*hier.Request){
		"Wait": func(*hier.Request) {},
		"Done": func(r *hier.Request) { <-r.Done() },
		"Test": func(r *hier.Request) {
			for done, _ := r.Test(); !done; done, _ = r.Test() {
				time.Sleep(time.Millisecond)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hiertest.Run(t, "2", func(ctx context.Context, world *hier.Comm) error {
				c, err := world.Dup(ctx, hier.WithTimeout(listenerTimeout), hier.WithSetting("HIER_LOG", "off"))
				if err == nil && c.Rank() == 1 {
					r := hier.StartRecv(ctx, c, []int{0}, 0, 0)
					if await(r); !errors.Is(r.Wait(), hier.ErrTimeout) {
						t.Error(r.Wait())
					}
				}
				return errors.Join(err, hier.Barrier(ctx, world))
			})
		})
	}
}
