package hiertest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestARankThatEndsBadlyEndsTheOthers(t *testing.T) {
	for want, end := range map[string]func(){"panic: oops": func() { panic("oops") }, "return an error instead": runtime.Goexit} {
		errs, _ := hiertest.Errors(t.Context(), "2,1", func(ctx context.Context, c *hier.Comm) error {
			if c.Rank() == 1 {
				end()
			}
			return hier.Barrier(ctx, c)
		})
		for _, err := range errs {
			testkit.Contains(t, fmt.Sprint(err), want)
		}
	}
}

func ExampleErrors() {
	errs, _ := hiertest.Errors(context.Background(), "2x1", func(ctx context.Context, c *hier.Comm) error {
		return hier.Bcast(ctx, c, []int{1}, c.Rank())
	})
	fmt.Println(errors.Is(errs[0], hier.ErrMismatch), errors.Is(errs[1], hier.ErrMismatch))
	// Output: true true
}
