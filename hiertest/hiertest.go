// Package hiertest runs a function on several ranks, for tests.
//
// The ranks are goroutines of the test's process. They meet, share memory and
// use sockets exactly as processes do, and need no launcher.
package hiertest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime/debug"
	"strconv"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// Run calls body once on each rank of a layout, and fails the test if any returns
// an error or panics. That rank then aborts the world, so the others do not wait for it.
//
// A layout is a number of ranks on one node ("4"), nodes times ranks ("2x4"), or
// each node's ranks ("3,1,2"). With ":cyclic", ranks are assigned to the nodes round-robin.
// On other systems than Linux, a layout of several ranks skips the test.
func Run(t testing.TB, layout string, body func(ctx context.Context, c *hier.Comm) error, opts ...hier.Option) {
	t.Helper()
	if nodeOf, _ := plan.ParseSpec(layout); len(nodeOf) > 1 && sys.Supported() != nil { // Errors reports a bad layout
		t.Skip(sys.Supported())
	}
	errs, err := Errors(t.Context(), layout, body, opts...)
	if err != nil {
		t.Fatal(err)
	}
	for rank, err := range errs {
		if err != nil {
			t.Errorf("rank %d of %s: %v", rank, layout, err)
		}
	}
	if errors.Join(errs...) != nil {
		t.FailNow()
	}
}

// Errors is Run for tests of failure: it returns each rank's error, from Init or
// from body. Its own error says that the layout is bad.
func Errors(ctx context.Context, layout string, body func(ctx context.Context, c *hier.Comm) error, opts ...hier.Option) ([]error, error) {
	nodeOf, err := plan.ParseSpec(layout)
	if err != nil {
		return nil, fmt.Errorf("hiertest: %w", err)
	}
	errs, addr, token := make([]error, len(nodeOf)), "@hiertest-"+rand.Text(), rand.Text()
	var ranks sync.WaitGroup
	for rank, node := range nodeOf {
		own := []hier.Option{hier.WithRank(rank, len(nodeOf), addr), hier.WithToken(token), hier.WithNode(strconv.Itoa(node))}
		ranks.Go(func() { runRank(ctx, body, append(own, opts...), &errs[rank]) })
	}
	ranks.Wait()
	return errs, nil
}

func runRank(ctx context.Context, body func(context.Context, *hier.Comm) error, opts []hier.Option, result *error) {
	c, err := hier.Init(ctx, opts...)
	if err != nil {
		*result = err
		return
	}
	defer func() {
		if value := recover(); value != nil {
			*result = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
		if *result != nil {
			c.Abort(*result)
		}
		err := c.Close()
		if *result == nil {
			*result = err
		}
	}()
	*result = errors.New("the function ended without returning, as t.Fatal does: return an error instead")
	*result = body(ctx, c)
}
