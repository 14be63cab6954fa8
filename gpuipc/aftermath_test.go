package gpuipc_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
)

// This file tests what the program finds after a call that failed, or was slow, while it was being queued or later.

var slowSignal = register("slow-signal", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[byte](ctx, r.Comm, 200)
	other, streamErr := r.NewStream()
	move := func(tag int, s gpuipc.Stream) error {
		if r.Rank() == 0 {
			return gpuipc.Send(ctx, r.Comm, b.Slice(100*tag, 100*tag+100), 1, tag, s)
		}
		return gpuipc.Recv(ctx, r.Comm, b.Slice(100*tag, 100*tag+100), 0, tag, s)
	}
	pausesAfterSignal.Store(r.Rank() == 1)
	first := make(chan error)
	go func() { first <- move(0, r.stream) }()
	time.Sleep(50 * time.Millisecond)
	for range 20 {
		err = cmp.Or(err, move(1, other))
	}
	return cmp.Or(err, streamErr, <-first, r.Wait(ctx, other), gpuipc.Free(ctx, r.Comm, b))
})

func TestASlotMayBeReusedBeforeItsSignalIsQueued(t *testing.T) {
	t.Parallel()
	run(t, "2", nil, slowSignal...)
}

var refusedSignal = register("refused-signal", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[byte](ctx, r.Comm, 100000)
	if r.Rank() == 1 {
		signalsUntilOneFails.Store(3)
	}
	if cmp.Or(sumOf(b, r.stream, true).Run(ctx, r.Comm), r.Close()) == nil {
		return errors.New("neither the call nor Close has failed")
	}
	time.Sleep(200 * time.Millisecond) // in which the stand-in would touch freed memory
	return exitWith(cmp.Or(err, r.within(cuda.Driver.SynchronizeAll)))
})

func TestCloseFreesNothingUnderHalfACall(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2", []string{"HIER_CHUNK=512"}, refusedSignal...)
}

// unnoticedFault has the program wait for its stream itself, after a kernel of its own has faulted.
var unnoticedFault = register("unnoticed-fault", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[byte](ctx, r.Comm, 100)
	if r.Rank() == 1 {
		gone, ownErr := r.own(unregistered, 100)
		err = cmp.Or(err, ownErr, r.queueCopy(b, gone, r.stream), r.free(gone))
	}
	if err = cmp.Or(err, gpuipc.Bcast(ctx, r.Comm, b, 1, r.stream)); r.Rank() == 0 {
		err = cmp.Or(err, r.Wait(ctx, r.stream))
	} else if _, _ = readBlindly(r, b); r.args[0] == "close" {
		err = cmp.Or(err, r.Close())
	} else {
		err = gpuipc.Bcast(ctx, r.Comm, b, 1, r.stream)
	}
	if !strings.Contains(fmt.Sprint(err), "ILLEGAL_ADDRESS") {
		return fmt.Errorf("the error is %w", err)
	}
	return exitWith(nil)
})

func TestTheNextCallFindsAKernelsFault(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2", onlyWhenWaitedFor, append(unnoticedFault, "call")...)
	runOnStandIn(t, "2", onlyWhenWaitedFor, append(unnoticedFault, "close")...)
}

// otherMismatch has a right Allreduce of rank 0's end for the mismatch of an empty call before it, or of a message.
var otherMismatch = register("other-mismatch", func(ctx context.Context, r *rank) error {
	memory, err := r.own(unregistered, 1200)
	other, streamErr := r.NewStream()
	if err := cmp.Or(err, streamErr, fillWithOnes(ctx, r, memory), hier.Barrier(ctx, r.host)); err != nil {
		return err
	}
	sum, spare, isEmpty := memory.Slice(0, 400), memory.Slice(400, 800+4*r.Rank()), r.args[0] == "empty"
	if r.Rank() == 0 {
		if isEmpty {
			err = sumOf(spare.Slice(0, 0), r.stream, true).Run(ctx, r.Comm)
		}
		err = cmp.Or(err, sumOf(sum, r.stream, true).Run(ctx, r.Comm))
	}
	switch err = cmp.Or(err, hier.Barrier(ctx, r.host)); {
	case r.Rank() == 1 && isEmpty:
		_ = sumOf(spare, r.stream, false).Run(ctx, r.Comm)
	case r.Rank() == 1:
		_ = gpuipc.Recv(ctx, r.Comm, spare, 0, 0, other)
	case !isEmpty:
		_ = gpuipc.Send(ctx, r.Comm, spare, 1, 0, other)
	}
	if values, _ := readBlindly(r, sum); r.Rank() == 0 && (!isPoisoned(values) || !errors.Is(r.Wait(ctx, r.stream), hier.ErrMismatch)) {
		return fmt.Errorf("the Allreduce has left %v", values[0])
	}
	return cmp.Or(err, r.free(memory))
})

func TestOnlyTheCallThatDiffersKeepsItsDst(t *testing.T) {
	t.Parallel()
	run(t, "2", nil, append(otherMismatch, "empty")...)
	run(t, "2", nil, append(otherMismatch, "message")...)
}
