package hier_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

var lengths = []int{0, 1, 73, 5000, 64 << 10, 64<<10 + 1, 300_000}

// receiveAny takes one message in one of the three ways that need no length.
func receiveAny(ctx context.Context, c *hier.Comm, way int) (data []byte, source int, err error) {
	var status hier.Status
	buf := slices.Repeat([]byte{7}, slices.Max(lengths)+1)
	switch way {
	case 0:
		return hier.RecvNew[byte](ctx, c, hier.AnySource, 5)
	case 1:
		status, err = hier.RecvUpTo(ctx, c, buf, hier.AnySource, 5)
	default:
		r := hier.StartRecvUpTo(ctx, c, buf, hier.AnySource, 5)
		err, status = r.Wait(), r.Status()
	}
	if slices.ContainsFunc(buf[status.Count:], func(b byte) bool { return b != 7 }) {
		err = errors.New("the rest of the buffer has changed")
	}
	return buf[:status.Count], status.Source, err
}

func TestAReceiveFromAnyRankGetsEachSendersMessagesInOrder(t *testing.T) {
	for _, layout := range []string{"1", "4", "3x1", "2x2"} {
		errs := ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
			var sends []*hier.Request
			for i, length := range lengths {
				sends = append(sends, hier.StartSend(ctx, c, letter(100*c.Rank()+i, length), 0, 5))
			}
			got := make([]int, c.Size())
			for i := 0; i < c.Size()*len(lengths) && c.Rank() == 0; i++ {
				data, source, err := receiveAny(ctx, c, i%3)
				if err != nil {
					return err
				}
				if err := ranks.Same(fmt.Sprint("from rank ", source), data, letter(100*source+got[source], lengths[got[source]])); err != nil {
					return err
				}
				got[source]++
			}
			return waitAll(sends)
		})
		if err := errors.Join(errs...); err != nil {
			t.Errorf("%s: %v", layout, err)
		}
	}
}

func TestAMessageGoesToTheEarliestReceiveThatItFits(t *testing.T) {
	for _, layout := range bothWays {
		errs := ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
			got, want := make([]int, 5), []int{0, 1, 2, 3, 4}
			var requests []*hier.Request
			for i, from := range []int{hier.AnySource, 1, 1, hier.AnySource, 1} {
				if c.Rank() == 0 {
					requests = append(requests, hier.StartRecv(ctx, c, got[i:i+1], from, 0))
				}
			}
			err := hier.Barrier(ctx, c)
			for i := 0; i < len(want) && c.Rank() == 1; i++ {
				got[i], err = i, errors.Join(err, hier.Send(ctx, c, want[i:i+1], 0, 0))
			}
			return errors.Join(err, waitAll(requests), ranks.Same("the receives", got, want))
		})
		if err := errors.Join(errs...); err != nil {
			t.Errorf("%s: %v", layout, err)
		}
	}
}

func TestAMessageThatDoesNotFitIsAMismatch(t *testing.T) {
	for text, receive := range map[string]ranks.Body{
		"had up to 2 int32": func(ctx context.Context, c *hier.Comm) error {
			return ranks.Second(hier.RecvUpTo(ctx, c, make([]int32, 2), hier.AnySource, 0))
		},
		"had any number of float32": func(ctx context.Context, c *hier.Comm) error {
			_, _, err := hier.RecvNew[float32](ctx, c, 1, 0)
			return err
		},
	} {
		ranks.Expect(t, ranks.Failures(t, "2", ranks.ExceptOn(0, receive, func(ctx context.Context, c *hier.Comm) error {
			return errors.Join(hier.Send(ctx, c, make([]int32, 3), 0, 0), hier.Barrier(ctx, c))
		})), hier.ErrMismatch, 1, "rank 1 sent 3 int32", text)
	}
}

func TestAReceiveFromAnyRankOutlastsAllButTheLastToLeave(t *testing.T) {
	for _, layout := range []string{"3", "3x1"} {
		errs, _ := hiertest.Errors(t.Context(), layout, func(ctx context.Context, c *hier.Comm) error {
			switch c.Rank() {
			case 1:
				return nil
			case 2:
				time.Sleep(100 * time.Millisecond)
				return hier.Send(ctx, c, []byte{9}, 0, 5)
			}
			if data, source, err := receiveAny(ctx, c, 0); err != nil || source != 2 || data[0] != 9 {
				return fmt.Errorf("got %v from rank %d: %v", data, source, err) //nolint:errorlint // it must not pass for the expected error
			}
			return receiveFrom(hier.AnySource)(ctx, c)
		})
		ranks.Expect(t, errs[:1], hier.ErrPeerFailed, ranks.Any, "all other ranks closed", "from any rank")
	}
}

func TestAReceiveFromAnyRankTimesOut(t *testing.T) {
	errs := ranks.Failures(t, "2,1", ranks.ExceptOn(0, receiveFrom(hier.AnySource), func(context.Context, *hier.Comm) error { return nil }),
		hier.WithTimeout(300*time.Millisecond))
	ranks.Expect(t, errs[:1], hier.ErrTimeout, 1, "to receive from any rank", "ranks 1, 2")
}

func TestOnlyAReceiveTakesAnySource(t *testing.T) {
	ranks.Expect(t, ranks.Failures(t, "1", func(ctx context.Context, c *hier.Comm) error {
		return hier.Send(ctx, c, []int{1}, hier.AnySource, 0)
	}), hier.ErrInvalid, 0, "is not a rank")
}
