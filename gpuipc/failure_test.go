package gpuipc_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

type floats = gpuipc.Buffer[float32]

// A mistake is a call that must fail on every rank, with a kind of error that says something.
type mistake struct {
	kind error
	says string
	make func(ctx context.Context, c *gpuipc.Comm, b floats) error
}

// mistakes are what the last rank does while the others call Allreduce on b, which has 8 elements.
var mistakes = []mistake{
	{hier.ErrMismatch, "rank 2 called Allreduce(8 float32, Sum, on a GPU), but rank 3 called Allreduce(7 float32, Sum, on a GPU)", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Allreduce(ctx, c, b.Slice(0, 7), b.Slice(0, 7), hier.Sum, 0)
	}},
	{hier.ErrMismatch, "called Bcast(0 float32, root 1, on a GPU)", func(ctx context.Context, c *gpuipc.Comm, _ floats) error {
		return gpuipc.Bcast(ctx, c, floats{}, 1, 0)
	}},
	{hier.ErrMismatch, "called Free", gpuipc.Free[float32]},
	{hier.ErrInvalid, "not GPU memory", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Allreduce(ctx, c, b, gpuipc.At[float32](raw.Address(make([]byte, 1<<16)), 8), hier.Sum, 0)
	}},
	{hier.ErrInvalid, "its allocation ends after", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Bcast(ctx, c, gpuipc.At[float32](b.Addr(), 1<<20), 0, 0)
	}},
	{hier.ErrInvalid, "must be at a multiple of 4", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Bcast(ctx, c, gpuipc.At[float32](b.Addr()+2, 1), 0, 0)
	}},
	{hier.ErrInvalid, "overlap", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Allreduce(ctx, c, b.Slice(1, 8), b.Slice(0, 7), hier.Sum, 0)
	}},
	{hier.ErrInvalid, "be its elements [6:8]", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Allgather(ctx, c, b, b.Slice(0, 2), 0)
	}},
	{hier.ErrInvalid, "on 4 ranks, src must have 12", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.ReduceScatter(ctx, c, b.Slice(0, 3), b, hier.Sum, 0)
	}},
	{hier.ErrInvalid, "needs an integer type", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Allreduce(ctx, c, b, b, hier.Xor, 0)
	}},
	{hier.ErrInvalid, "root 4 is not a rank", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Reduce(ctx, c, b, b, hier.Sum, 4, 0)
	}},
	{hier.ErrInvalid, "does not start where", func(ctx context.Context, c *gpuipc.Comm, b floats) error { return gpuipc.Free(ctx, c, b.Slice(1, 8)) }},
	{hier.ErrInvalid, "not registered", gpuipc.Unregister[float32]},
	{context.Canceled, "canceled", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		ctx, cancel := context.WithCancel(ctx)
		cancel()
		return gpuipc.Allreduce(ctx, c, b, b, hier.Sum, 0)
	}},
	{hier.ErrPeerFailed, "the loss is NaN", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		c.Abort(errors.New("the loss is NaN"))
		return gpuipc.Allreduce(ctx, c, b, b, hier.Sum, 0)
	}},
}

// tryEach has try make each mistake on a new communicator, with a buffer whose values must not change.
// It closes the communicator, and then expects afterClose to be refused.
func tryEach(ctx context.Context, r *rank, mistakes []mistake, values []float32, try func(mistake, floats) error, afterClose func(floats) error) error {
	for _, mistake := range mistakes {
		b, err := filled(ctx, r, values...)
		if err != nil {
			return err
		}
		err = cmp.Or(try(mistake, b), holds(ctx, r, b, values...), hier.Barrier(ctx, r.host), r.Close(), leaks(), expect(afterClose(b), hier.ErrClosed, -1))
		if err != nil {
			return err
		}
		r.stream = 0
		if r.Comm, err = gpuipc.New(ctx, r.host, r.device); err != nil {
			return err
		}
	}
	return nil
}

var makeMistakes = register("mistakes", func(ctx context.Context, r *rank) error {
	bcast := func(b floats) error { return gpuipc.Bcast(ctx, r.Comm, b, 0, 0) }
	return tryEach(ctx, r, mistakes, []float32{1, 2, 3, 4, 5, 6, 7, 8}, func(mistake mistake, b floats) (err error) {
		if r.Rank() == 3 {
			err = mistake.make(ctx, r.Comm, b)
		} else {
			err = gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, 0)
		}
		return cmp.Or(expect(err, mistake.kind, 3, mistake.says), expect(bcast(b), err, 3))
	}, bcast)
})

func TestOneRanksMistakeFailsAll(t *testing.T) { run(t, "2x2", smallChunks, makeMistakes...) }

var dieInACall = register("die-in-a-call", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 100000)
	fmt.Println("running")
	for err == nil {
		err = cmp.Or(gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), r.Wait(ctx, r.stream))
	}
	_ = r.Close() // it must return, whatever is stuck
	return report(expect(err, hier.ErrPeerFailed, 2))
})

func TestADeathIsNamed(t *testing.T) {
	t.Parallel()
	for name, setUp := range map[string]struct {
		layout string
		driver func(testing.TB) []string
		env    []string
	}{
		"in the pipeline": {"2x2", standin.UnlessRealGPU, smallChunks},
		"on one node":     {"3", standin.UnlessRealGPU, nil},
		"with its kernel still queued, which its neighbours' streams wait for": {"3", standin.Env, []string{"STANDIN_STALL=1"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ranks := testkit.StartRanks(t, setUp.layout, append(setUp.driver(t), setUp.env...), dieInACall...)
			ranks[2].Await("running")
			time.Sleep(50 * time.Millisecond)
			ranks[2].Kill()
			awaitReports(t, slices.Delete(ranks, 2, 3))
		})
	}
}

var stall = register("stall", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 100)
	if err != nil {
		return err
	}
	want, says := hier.ErrTimeout, "has not finished the work"
	switch r.args[0] {
	case "absent":
		says = "in Allreduce(100 float32, Sum, on a GPU)"
		if r.Rank() == 1 {
			time.Sleep(testkit.Patience)
		}
	case "closed":
		want, says = hier.ErrClosed, "closed"
		if r.Rank() == 1 {
			time.Sleep(testkit.Patience)
		}
		time.AfterFunc(50*time.Millisecond, func() { _ = r.Close() })
	case "deserted":
		want, says = hier.ErrPeerFailed, "rank 1: peer failed: it closed"
		if r.Rank() == 1 {
			fmt.Println(gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), r.host.Close())
			os.Exit(0)
		}
	}
	err = cmp.Or(gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), r.Wait(ctx, r.stream))
	return report(expect(err, want, -1, says))
})

// awaitEachEnd gives a command on two ranks each name as its argument, with that name's environment, and checks rank 0's report.
func awaitEachEnd(t *testing.T, command []string, envs map[string][]string) {
	for how, env := range envs {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			awaitReports(t, testkit.StartRanks(t, "2", slices.Concat(standin.Env(t), env), append(command, how)...)[:1])
		})
	}
}

func TestEveryWaitCanEnd(t *testing.T) {
	t.Parallel()
	awaitEachEnd(t, stall, map[string][]string{
		"absent": {"HIER_TIMEOUT=2s"}, "closed": nil, "kernel": {"HIER_TIMEOUT=2s", "STANDIN_STALL=1"}, "deserted": {"STANDIN_STALL=1"},
	})
}

var newFails = testkit.Register("new-fails", func(ctx context.Context, args []string) error {
	host, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer host.Close()
	device := 0
	if host.Rank() == 1 && args[0] == "ordinal" {
		device = 9
	} else if host.Rank() == 1 {
		name, value, _ := strings.Cut(args[0], "=")
		_ = os.Setenv(name, value) // the name is valid
	}
	_, err = gpuipc.New(ctx, host, device)
	fmt.Println(err)
	return hier.Barrier(ctx, host) // which still works
})

func TestNewSaysWhichRankHasNoGPU(t *testing.T) {
	for fault, says := range map[string]string{
		"ordinal":                "rank 1: invalid argument: there is no GPU 9: this rank sees 4",
		"CUDA_VISIBLE_DEVICES=7": `rank 1: libcuda.so.1: cuInit failed with error 100 (CUDA_ERROR_NO_DEVICE); no GPU is visible`,
		"STANDIN_CAPABILITY=6":   "has compute capability 6.0: use one with 7.0 or later",
	} {
		if output := runOnStandIn(t, "2", nil, append(newFails, fault)...); strings.Count(output, says) != 2 {
			t.Errorf("both ranks should say %q:\n%s", says, output)
		}
	}
}

func TestANilCommIsRefused(t *testing.T) {
	var c *gpuipc.Comm
	_, allocErr := gpuipc.Alloc[float32](t.Context(), c, 1)
	_, newErr := gpuipc.New(t.Context(), nil, 0)
	_, pickErr := gpuipc.PickDevice(t.Context(), nil)
	_, explainErr := c.Explain(hier.Call{})
	for _, err := range []error{allocErr, newErr, pickErr, explainErr, c.Wait(t.Context(), 0), gpuipc.Bcast(t.Context(), c, floats{}, 0, 0)} {
		if err := expect(err, hier.ErrInvalid, -1, "nil"); err != nil {
			t.Error(err)
		}
	}
	c.Abort(nil)
	if c.Close() != nil || c.Rank() != -1 {
		t.Error("a nil communicator should have rank -1, and close")
	}
}
