package gpuipc_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
)

var kernelFaults = register("kernel-faults", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[byte](ctx, r.Comm, 100)
	if r.Rank() == 1 {
		gone, ownErr := r.own(unregistered, 100)
		err = cmp.Or(err, ownErr, r.queueCopy(b, gone, r.stream), r.free(gone))
	}
	callErr := gpuipc.Bcast(ctx, r.Comm, b, 1, r.stream) // the stream begins at once, so the call itself may meet the fault
	if err := cmp.Or(err, hier.Barrier(ctx, r.host)); err != nil {
		return err
	}
	if r.Rank() == 0 {
		err = expect(cmp.Or(callErr, r.Wait(ctx, r.stream)), hier.ErrPeerFailed, 1, "ILLEGAL_ADDRESS")
	} else if first, second := r.Wait(ctx, r.stream), r.Wait(ctx, r.stream); first == nil || second == nil || errors.Is(second, hier.ErrInvalid) {
		err = fmt.Errorf("after a fault, Wait returned %w and then %w", first, second)
	}
	return exitWith(cmp.Or(err, hier.Barrier(ctx, r.host)))
})

// exitWith ends a rank whose GPU is of no more use.
func exitWith(err error) error {
	if err == nil {
		os.Exit(0)
	}
	return err
}

func TestAKernelsFaultReachesTheOthers(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2", onlyWhenWaitedFor, kernelFaults...)
}

// The driver may wait for the whole GPU before it frees anything.
var freeWhileStuck = register("free-while-stuck", func(ctx context.Context, r *rank) error {
	idle, idleErr := r.newComm(ctx)
	_, idlePatternErr := gpuipc.Indexed(ctx, idle, []int{0}, 1)
	pattern, patternErr := gpuipc.Indexed(ctx, r.Comm, []int{0}, 1)
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 100_000)
	err = cmp.Or(idleErr, idlePatternErr, patternErr, err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), hier.Barrier(ctx, r.host))
	if err != nil {
		return err
	}
	freeHangs.Store(true)
	r.Abort(errors.New("enough"))
	return exitWith(cmp.Or(expect(pattern.Free(), hier.ErrPeerFailed, -1, "enough"), idle.Close()))
})

func TestNothingHangsInTheDriversFree(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2", []string{"STANDIN_STALL=1"}, freeWhileStuck...)
}

var overruns = register("overruns", func(ctx context.Context, r *rank) error {
	first, firstErr := r.own(pooled, 1000)
	second, secondErr := r.own(pooled, 1000)
	packed, err := gpuipc.Alloc[byte](ctx, r.Comm, 1)
	pack := func(bytes int) error {
		return gpuipc.Pack(r.Comm, packed, gpuipc.At[byte](first.Addr(), bytes), gpuipc.Strided(1, 1, 1), r.stream)
	}
	err = cmp.Or(firstErr, secondErr, err, expect(pack(int(second.Addr()-first.Addr())+1), hier.ErrInvalid, -1, "ends after 1000"))
	rangeBytes = 1 << 20
	return cmp.Or(err, expect(pack(1001), hier.ErrInvalid, -1, "no memory is mapped"),
		pack(1000), r.Wait(ctx, r.stream), r.free(first), r.free(second))
})

func TestPoolAndVirtualMemoryIsBounded(t *testing.T) { runOnStandIn(t, "1", nil, overruns...) }

var anySlice = register("any-slice", func(ctx context.Context, r *rank) error {
	layer := &struct {
		next    *int
		weights [3]float32
	}{new(int), [3]float32{1, 2, 3}}
	mapped, mappedErr := hier.Alloc[float32](ctx, r.host, 3)
	b, err := filled(ctx, r, layer.weights[:]...)
	return cmp.Or(mappedErr, err, gpuipc.Download(ctx, r.Comm, layer.weights[:], b, r.stream),
		gpuipc.Download(ctx, r.Comm, mapped, b, r.stream), gpuipc.Upload(ctx, r.Comm, b, mapped, r.stream), holds(ctx, r, b, 1, 2, 3))
})

func TestUploadAndDownloadTakeAnySlice(t *testing.T) { run(t, "1", nil, anySlice...) }
