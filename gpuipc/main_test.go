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
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// A rank is one process of a test.
type rank struct {
	*gpuipc.Comm
	host   *hier.Comm
	device int
	stream gpuipc.Stream
	args   []string
}

// register names what each rank of a test does. Afterwards, no memory or event of the stand-in's may be left.
func register(name string, body func(context.Context, *rank) error) []string {
	return testkit.Register(name, func(ctx context.Context, args []string) error {
		host, err := hier.Init(ctx)
		if err != nil {
			return err
		}
		defer host.Close()
		gpu.LoadDriver, gpu.Sysfs = loadTampered, cmp.Or(os.Getenv("SYSFS"), gpu.Sysfs)
		r := &rank{host: host, args: args}
		if r.device, err = gpuipc.PickDevice(ctx, host); err != nil {
			return err
		}
		if r.Comm, err = r.newComm(ctx); err != nil {
			return err
		}
		if r.stream, err = r.NewStream(); err == nil {
			err = body(ctx, r)
		}
		if err != nil {
			return err
		}
		// The barrier keeps a slow rank from arriving after the others' Close has timed out.
		return cmp.Or(hier.Barrier(ctx, host), r.Close(), leaks())
	})
}

// newComm lets the kernels of New's trial end, even where all others stall.
func (r *rank) newComm(ctx context.Context) (*gpuipc.Comm, error) {
	stall := os.Getenv("STANDIN_STALL")
	err := os.Unsetenv("STANDIN_STALL")
	c, newErr := gpuipc.New(ctx, r.host, r.device)
	return c, cmp.Or(newErr, err, os.Setenv("STANDIN_STALL", stall))
}

func leaks() error {
	maps, err := os.ReadFile("/proc/self/maps")
	if count := strings.Count(string(maps), "memfd:standin"); count > 0 {
		return fmt.Errorf("%d of the driver's objects are left after Close", count)
	}
	return err
}

// run runs a command on the ranks of a layout, on a real GPU if there is one, and returns their output.
func run(t *testing.T, layout string, env []string, command ...string) string {
	t.Helper()
	return testkit.StartRanks(t, layout, slices.Concat(standin.UnlessRealGPU(t), env), command...).Ends(0)
}

// runOnStandIn is run for a test that needs one of the stand-in's faults.
func runOnStandIn(t *testing.T, layout string, env []string, command ...string) string {
	t.Helper()
	return testkit.StartRanks(t, layout, slices.Concat(standin.Env(t), env), command...).Ends(0)
}

// report prints a rank's outcome. The rank then stays, so that no other takes its end for the failure.
func report(outcome error) error {
	fmt.Println("outcome:", outcome)
	time.Sleep(testkit.Patience)
	return nil
}

// awaitReports checks that some ranks report no error.
func awaitReports(t *testing.T, ranks testkit.Job) {
	t.Helper()
	for _, p := range ranks {
		p.Await("outcome:")
		testkit.Contains(t, p.Output(), "outcome: <nil>")
	}
}

// The kinds of memory that a program may bring.
const (
	allocated = iota
	registered
	unregistered
	managed
	pooled
	numKinds
)

func (r *rank) within(body func(cuda.Driver) error) error {
	return r.Core().GPU().Within(func() error { return body(r.Core().GPU().Driver) })
}

// own allocates as a program's own code would.
func (r *rank) own(kind, bytes int) (b gpuBytes, err error) {
	err = r.within(func(d cuda.Driver) (err error) {
		var p cuda.Ptr
		switch kind {
		case managed:
			p, err = d.AllocManaged(bytes)
		case pooled:
			p, err = d.AllocPooled(bytes, cuda.Stream(r.stream))
			err = cmp.Or(err, d.Synchronize(cuda.Stream(r.stream)))
		default:
			p, err = d.Alloc(bytes)
		}
		b = gpuipc.At[byte](uintptr(p), bytes)
		return err
	})
	return b, err
}

func (r *rank) free(b gpuBytes) error {
	return r.within(func(d cuda.Driver) error { return d.Free(cuda.Ptr(b.Addr())) })
}

// queueCopy stands for a program's own kernel: it has not run when it returns.
func (r *rank) queueCopy(dst, src gpuBytes, stream gpuipc.Stream) error {
	if src.Len() == 0 {
		return nil
	}
	return r.within(func(d cuda.Driver) error {
		return d.Copy(cuda.Ptr(dst.Addr()), cuda.Ptr(src.Addr()), src.Len(), cuda.Stream(stream))
	})
}

// filled returns memory from Alloc that holds values.
func filled[T hier.Number](ctx context.Context, r *rank, values ...T) (gpuipc.Buffer[T], error) {
	b, err := gpuipc.Alloc[T](ctx, r.Comm, len(values))
	return b, cmp.Or(err, gpuipc.Upload(ctx, r.Comm, b, values, r.stream))
}

func holds[T hier.Number](ctx context.Context, r *rank, b gpuipc.Buffer[T], want ...T) error {
	got := make([]T, b.Len())
	if err := gpuipc.Download(ctx, r.Comm, got, b, r.stream); err != nil || slices.Equal(got, want) {
		return err
	}
	return fmt.Errorf("got %.200s, want %.200s", fmt.Sprint(got), fmt.Sprint(want))
}

// expect checks that err is of a kind, blames a rank unless that is negative, and says some things.
func expect(err, kind error, culprit int, parts ...string) error {
	if !errors.Is(err, kind) {
		return fmt.Errorf("got %w, want %w", err, kind)
	}
	if blamed, _ := errors.AsType[*hier.RankError](err); culprit >= 0 && (blamed == nil || blamed.Rank != culprit) {
		return fmt.Errorf("%w: want rank %d blamed", err, culprit)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			return fmt.Errorf("%w: want %q in that", err, part)
		}
	}
	return nil
}

type gpuBytes = gpuipc.Buffer[byte]

// A gpuCall is a collective on bytes whose type is known only at run time.
type gpuCall struct {
	call.Signature
	Dst, Src gpuBytes
	Stream   gpuipc.Stream
	AtOnce   bool
}

func (k gpuCall) Run(ctx context.Context, c *gpuipc.Comm) error {
	span := func(b gpuBytes) gpu.Span {
		return gpu.Span{Start: cuda.Ptr(b.Addr()), Count: k.Type.Count(b.Len()), Type: k.Type}
	}
	return c.Run(ctx, gpucall.Collective{Args: *k.Args(nil, nil), Dst: span(k.Dst), Src: span(k.Src), Stream: cuda.Stream(k.Stream), AtOnce: k.AtOnce})
}

// inPlace returns a rank's call that works in place on whole, which is the longer of its two buffers.
func inPlace(s call.Signature, rank int, whole gpuBytes) gpuCall {
	k, own := gpuCall{Signature: s, Dst: whole, Src: whole}, rank*s.BlockBytes()
	switch s.Kind {
	case call.Allgather, call.Gather:
		k.Src = whole.Slice(own, own+s.BlockBytes())
	case call.ReduceScatter, call.Scatter:
		k.Dst = whole.Slice(own, own+s.BlockBytes())
	}
	return k
}
