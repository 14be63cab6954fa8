package hier_test

import (
	"context"
	"errors"
	"image"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

// keepLast reduces n copies of value, and complains if a call that fails has written to dst.
func keepLast[T comparable](value T, n int) ranks.Body {
	return func(ctx context.Context, c *hier.Comm) error {
		var zero T
		dst := make([]T, n)
		err := hier.AllreduceFunc(ctx, c, dst, slices.Repeat([]T{value}, n), func(_, b T) T { return b })
		if err != nil && slices.ContainsFunc(dst, func(x T) bool { return x != zero }) {
			return errors.New("dst was changed")
		}
		return err
	}
}

func TestAllreduceFuncRefusesAnotherTypeOfTheSameSize(t *testing.T) {
	type span struct{ from, to int32 }
	type pair struct{ from, to int32 }
	for layout, n := range map[string]int{"3": 2, "1,1,1": 0, "2,1": 100_000} {
		for text, odd := range map[string]ranks.Body{
			"float64":                           keepLast(1.0, n),
			"[2]int32":                          keepLast([2]int32{1, 2}, n),
			"pair struct{from int32; to int32}": keepLast(pair{1, 2}, n),
			"span struct{to int32; from int32}": func() ranks.Body {
				type span struct{ to, from int32 }
				return keepLast(span{1, 2}, n)
			}(),
		} {
			errs := ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
				// A first call that agrees leaves a plan, which the second reuses.
				if err := keepLast(span{1, 2}, n)(ctx, c); err != nil || c.Rank() != 1 {
					return errors.Join(err, keepLast(span{1, 2}, n)(ctx, c))
				}
				return odd(ctx, c)
			})
			ranks.Expect(t, errs, hier.ErrMismatch, 1, text)
			ranks.Expect(t, errs, hier.ErrMismatch, 1, "span struct{from int32; to int32}")
		}
	}
}

// Two programs may each declare the type, in packages of their own.
func TestAllreduceFuncTakesOneTypeFromTwoPackages(t *testing.T) {
	type Point struct{ X, Y int }
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		if c.Rank() == 0 {
			return keepLast(image.Pt(1, 2), 3)(ctx, c)
		}
		return keepLast(Point{1, 2}, 3)(ctx, c)
	})
}
