// Package portable tests a world of one rank, which must run on any system. CI runs it as WebAssembly too.
package portable

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/ddp"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func world(t *testing.T) *hier.Comm {
	c, err := hier.Init(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, c.Close()) })
	return c
}

func TestCollectivesGiveTheRanksOwnData(t *testing.T) {
	ctx, c := t.Context(), world(t)
	for _, count := range []int{1, 1 << 20} {
		src, err := hier.Alloc[float32](ctx, c, count)
		check(t, err)
		src[count-1] = 7
		for name, collective := range map[string]func(dst []float32) error{
			"Allreduce":      func(dst []float32) error { return hier.Allreduce(ctx, c, dst, src, hier.Avg) },
			"StartAllreduce": func(dst []float32) error { return hier.StartAllreduce(ctx, c, dst, src, hier.Sum).Wait() },
			"Allgather":      func(dst []float32) error { return hier.Allgather(ctx, c, dst, src) },
			"Alltoall":       func(dst []float32) error { return hier.Alltoall(ctx, c, dst, src) },
			"SendRecv":       func(dst []float32) error { return hier.SendRecv(ctx, c, dst, 0, src, 0, 1) },
		} {
			dst := make([]float32, count)
			if err := collective(dst); err != nil || !slices.Equal(dst, src) {
				t.Errorf("%s of %d gave %v and %v", name, count, dst[count-1], err)
			}
		}
		check(t, hier.Barrier(ctx, c), hier.Free(src))
	}
}

func TestAReceiveWaitsForAnotherGoroutine(t *testing.T) {
	ctx, c, got := t.Context(), world(t), []int{0}
	copied, err := c.Dup(ctx)
	check(t, err)
	sent := make(chan error, 1)
	time.AfterFunc(20*time.Millisecond, func() { sent <- hier.Send(ctx, copied, []int{5}, 0, 0) })
	if err := cmp.Or(hier.Recv(ctx, copied, got, 0, 0), <-sent, copied.Close()); err != nil || got[0] != 5 {
		t.Errorf("got %v and %v", got, err)
	}
}

func TestAModelTrainsAndRecovers(t *testing.T) {
	ctx, step := t.Context(), 0
	model, err := ddp.New(ctx, world(t), [][]float32{{1, 2}}, ddp.WithRecovery(&step))
	check(t, err)
	check(t, model.Recover(ctx), model.Grow(ctx))
	copy(model.Grad(0), []float32{4, 8})
	check(t, model.Ready(ctx, 0))
	if _, err := model.Finish(ctx, 4); err != nil || !slices.Equal(model.Grad(0), []float32{1, 2}) {
		t.Errorf("the gradient is %v, and the error %v", model.Grad(0), err)
	}
	check(t, model.Close(), model.Comm().Close())
}

func TestHiertestRunsOneRankWithATraceAnywhere(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	hiertest.Run(t, "1", hier.Barrier, hier.WithSetting("HIER_TRACE", path))
	trace, err := os.ReadFile(path)
	if err != nil || !bytes.Contains(trace, []byte("Barrier")) {
		t.Errorf("the trace is %q: %v", trace, err)
	}
}
