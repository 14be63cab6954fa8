package hier_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

func TestCallsThatNeverWaitDoNotHoldUpOtherMessages(t *testing.T) {
	for _, layout := range bothWays {
		var busy, sent atomic.Bool
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			long, other := make([]byte, 100_000), 1-c.Rank()
			err := hier.SendRecv(ctx, c, []int{0}, other, []int{0}, other, 0)
			if c.Rank() == 1 {
				for err == nil && !busy.Load() {
					time.Sleep(time.Millisecond)
				}
				defer sent.Store(true)
				return errors.Join(err, hier.Send(ctx, c, long, 0, 1))
			}
			r := hier.StartRecv(ctx, c, long, 1, 1)
			for began := time.Now(); err == nil && !sent.Load(); busy.Store(time.Since(began) > 100*time.Millisecond) {
				if err = hier.Multicast(ctx, c, []int{0}, nil, 0); time.Since(began) > 5*time.Second {
					err = errors.New("the started receive has not moved")
				}
			}
			return errors.Join(err, r.Wait())
		})
	}
}

func TestATimeoutExplainsAMessageToTheRankItself(t *testing.T) {
	ranks.Expect(t, ranks.Failures(t, "1", func(ctx context.Context, c *hier.Comm) error {
		return hier.Send(ctx, c, make([]byte, 1<<20), 0, 0)
	}, hier.WithTimeout(50*time.Millisecond), hier.WithLogger(zap.NewNop())), hier.ErrTimeout, 0, "waits for itself", "SendRecv")
}

func TestATimeoutNamesAMessageWithAnotherTag(t *testing.T) {
	errs := ranks.Failures(t, "2", func(ctx context.Context, c *hier.Comm) error {
		if c.Rank() == 0 {
			return hier.Send(ctx, c, []int{0}, 1, 3)
		}
		return hier.Recv(ctx, c, []int{0}, 0, 4)
	}, hier.WithTimeout(time.Second), hier.WithLogger(zap.NewNop()))
	ranks.Expect(t, errs[1:], hier.ErrTimeout, 0, "tag 4", "held its message with tag 3")
}

func TestASocketThatCannotFillABufferDoesNotBlameTheSender(t *testing.T) {
	receiveIntoReadOnly(t)
}

func TestTLSThatCannotFillABufferDoesNotCrash(t *testing.T) {
	receiveIntoReadOnly(t, hier.WithSetting("HIER_ENCRYPT", "on"), hier.WithSetting("HIER_TOKEN", t.Name()))
}

func receiveIntoReadOnly(t *testing.T, options ...hier.Option) {
	errs := ranks.Failures(t, "2x1", func(ctx context.Context, c *hier.Comm) error {
		readOnly, err := hier.ShareFrom(ctx, c, make([]byte, 100_000), 0)
		if err != nil {
			return err
		} else if c.Rank() == 0 {
			return errors.Join(hier.Send(ctx, c, readOnly, 1, 0), hier.Barrier(ctx, c), hier.Free(readOnly))
		}
		return errors.Join(hier.Recv(ctx, c, readOnly, 0, 0), hier.Free(readOnly))
	}, append(options, hier.WithSetting("HIER_NET", "tcp"))...)
	ranks.Expect(t, errs, hier.ErrInvalid, 1, "read-only")
}
