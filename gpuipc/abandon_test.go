package gpuipc_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func sumOf(b gpuBytes, stream gpuipc.Stream, atOnce bool) gpuCall {
	return gpuCall{Signature: call.Signature{Kind: call.Allreduce, Type: kernel.Float32}, Dst: b, Src: b, Stream: stream, AtOnce: atOnce}
}

func fillWithOnes(ctx context.Context, r *rank, b gpuBytes) error {
	return gpuipc.Upload(ctx, r.Comm, b, raw.Bytes(slices.Repeat([]float32{1}, b.Len()/4)), r.stream)
}

// readBlindly waits for the stream and reads a buffer as a program's own code would, with no word from the communicator.
func readBlindly(r *rank, b gpuBytes) ([]float32, error) {
	values := make([]float32, b.Len()/4)
	return values, r.within(func(d cuda.Driver) error {
		return d.Download(raw.Bytes(values), cuda.Ptr(b.Addr()), cuda.Stream(r.stream))
	})
}

func allAre(values []float32, want float32) bool {
	return !slices.ContainsFunc(values, func(v float32) bool { return v != want })
}

func isPoisoned(values []float32) bool {
	return bytes.Count(raw.Bytes(values), []byte{0xFF}) == 4*len(values)
}

// signalsUntilDeath has the rank die once its stream has done all its work before some signal.
var signalsUntilDeath atomic.Int64

func (d tampered) dieIfDue(s cuda.Stream) {
	if signalsUntilDeath.Add(-1) == 0 {
		_ = d.Synchronize(s) // it dies either way
		fmt.Println("dying at", time.Now().UnixMilli())
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
}

// dieAtAStep has a rank die at one of the signals of two calls. The others then shrink, and sum again.
var dieAtAStep = register("die-at-a-step", func(ctx context.Context, r *rank) error {
	victim, _ := strconv.Atoi(r.args[0])
	step, _ := strconv.ParseInt(r.args[1], 10, 64)
	isStaged := r.args[2] == "staged"
	const bytes = 20000
	memory, err := gpuipc.Alloc[byte](ctx, r.Comm, 2*bytes)
	first, second := memory.Slice(0, bytes), memory.Slice(bytes, 2*bytes)
	if err := cmp.Or(err, fillWithOnes(ctx, r, memory), hier.Barrier(ctx, r.host)); err != nil {
		return err
	}
	if r.Rank() == victim {
		signalsUntilDeath.Store(step)
	}
	errs := []error{sumOf(first, r.stream, isStaged).Run(ctx, r.Comm), sumOf(second, r.stream, isStaged).Run(ctx, r.Comm)}
	if r.Rank() == victim {
		fmt.Println("no such step")
		return exitWith(r.Wait(ctx, r.stream))
	}
	values, err := readBlindly(r, memory)
	fmt.Println("stream ended at", time.Now().UnixMilli())
	for i, part := range [][]float32{values[:bytes/4], values[bytes/4:]} {
		if errs[i] == nil && !allAre(part, float32(r.Size())) && !isPoisoned(part) {
			return fmt.Errorf("call %d has left a partial result: %v", i, slices.Compact(part))
		} else if errs[i] == nil && isPoisoned(part) {
			err = cmp.Or(err, expect(r.Wait(ctx, r.stream), hier.ErrPeerFailed, victim))
		}
	}
	if err := cmp.Or(err, expect(sumOf(first, r.stream, false).Run(ctx, r.Comm), hier.ErrPeerFailed, victim), r.Close(), leaks()); err != nil {
		return err
	}
	if r.host, err = r.host.Shrink(ctx); err != nil {
		return err
	}
	if r.Comm, err = r.newComm(ctx); err != nil {
		return err
	}
	r.stream = 0
	b, err := filled(ctx, r, float32(1))
	return exitWith(cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, 0), holds(ctx, r, b, float32(r.Size())), r.Close(), r.host.Close()))
})

// killAtSteps returns how many steps the two calls have, unless it skips some.
func killAtSteps(t *testing.T, layout, victim, memory string, every int, env ...string) (steps int) {
	for step := 1; ; step += every {
		ranks := testkit.StartRanks(t, layout, slices.Concat(standin.UnlessRealGPU(t), smallChunks, env), append(dieAtAStep, victim, fmt.Sprint(step), memory)...)
		index, _ := strconv.Atoi(victim)
		lastWords := ranks[index].Ends(testkit.AnyStatus)
		output := slices.Delete(ranks, index, index+1).Ends(0)
		if strings.Contains(lastWords, "no such step") || t.Failed() {
			return step - 1
		}
		died, _ := strconv.Atoi(testkit.Matches(`dying at (\d+)`, lastWords)[0])
		slowest := math.MinInt
		for _, text := range testkit.Matches(`stream ended at (\d+)`, output) {
			ended, _ := strconv.Atoi(text)
			slowest = max(slowest, ended-died)
		}
		t.Logf("step %d: the last stream ended %d ms after the death", step, slowest)
	}
}

func TestSurvivorsOfADeathGetTheSumOrNaN(t *testing.T) {
	t.Parallel()
	killAtSteps(t, "2x2", "2", "staged", 7)
	killAtSteps(t, "3", "0", "registered", 3)
}

var lateMismatch = register("late-mismatch", func(ctx context.Context, r *rank) error {
	memory, err := r.own(unregistered, 3*400)
	before, odd, after := memory.Slice(0, 400), memory.Slice(400, 800-4*(r.Rank()/3)), memory.Slice(800, 1200)
	if err := cmp.Or(err, fillWithOnes(ctx, r, memory), hier.Barrier(ctx, r.host)); err != nil {
		return err
	}
	if r.Rank() == 3 { // so that the others have queued all three
		time.Sleep(200 * time.Millisecond)
	}
	var errs []error
	for _, b := range []gpuBytes{before, odd, after} {
		errs = append(errs, sumOf(b, r.stream, true).Run(ctx, r.Comm))
	}
	values, err := readBlindly(r, memory)
	if !allAre(values[:100], 4) || !allAre(values[100:200], 1) || errs[2] == nil && !isPoisoned(values[200:]) {
		return fmt.Errorf("the three calls have left %v", slices.Compact(values))
	}
	return cmp.Or(err, errs[0], expect(cmp.Or(errs[1], r.Wait(ctx, r.stream)), hier.ErrMismatch, 3), r.free(memory))
})

func TestAMismatchThatShowsLateLeavesDstAndEarlierResults(t *testing.T) {
	t.Parallel()
	run(t, "2x2", nil, lateMismatch...)
}

// latePeer has rank 3 wait until the others have queued their calls.
var latePeer = register("late-peer", func(ctx context.Context, r *rank) error {
	bytes, _ := strconv.Atoi(r.args[0])
	b, err := r.own(unregistered, bytes)
	if err = cmp.Or(err, fillWithOnes(ctx, r, b)); r.Rank() == 3 {
		err = cmp.Or(err, hier.Barrier(ctx, r.host))
	}
	began := time.Now()
	for range 20 {
		err = cmp.Or(err, sumOf(b, r.stream, true).Run(ctx, r.Comm))
	}
	if r.Rank() != 3 {
		fmt.Println("queuing 20 calls took", time.Since(began))
		err = cmp.Or(err, hier.Barrier(ctx, r.host))
	}
	values, readErr := readBlindly(r, b)
	if !allAre(values, 1<<40) {
		err = cmp.Or(err, errors.New("wrong elements"))
	}
	return cmp.Or(err, readErr, r.free(b))
})

func TestCallsAreQueuedBeforeAPeerComes(t *testing.T) {
	t.Parallel()
	bytes := "100000"
	if standin.RealGPU() {
		bytes = "16000000"
	}
	t.Log(run(t, "2x2", nil, append(latePeer, bytes)...))
}

// twoCommunicators makes calls on both in one order, with messages and frees between them, on streams of their own.
var twoCommunicators = register("two-communicators", func(ctx context.Context, r *rank) error {
	const bytes = 40000
	other, err := r.newComm(ctx)
	memory, ownErr := r.own(unregistered, 4*bytes)
	second, streamErr := r.NewStream()
	third, thirdErr := r.NewStream()
	part := func(i int) gpuBytes { return memory.Slice(i*bytes, (i+1)*bytes) }
	err = cmp.Or(err, ownErr, streamErr, thirdErr, fillWithOnes(ctx, r, memory))
	for round := 0; err == nil && round < 3; round++ {
		scrap, ownErr := r.own(unregistered, 100)
		freed := make(chan error)
		go func() { freed <- r.free(scrap) }()
		next, previous := (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
		err = cmp.Or(ownErr, sumOf(part(0), r.stream, true).Run(ctx, r.Comm), sumOf(part(1), second, true).Run(ctx, other),
			gpuipc.SendRecv(ctx, r.Comm, part(2), previous, part(3), next, 0, third), sumOf(part(1), second, false).Run(ctx, other), <-freed)
	}
	values, readErr := []float32(nil), cmp.Or(err, other.Wait(ctx, second), r.Wait(ctx, third))
	if readErr == nil {
		values, readErr = readBlindly(r, memory)
	}
	if got := slices.Compact(values); readErr == nil && !slices.Equal(got, []float32{64, 4096, 1}) {
		readErr = fmt.Errorf("wrong elements: %v", got)
	}
	return cmp.Or(readErr, hier.Barrier(ctx, r.host), other.Close(), r.free(memory))
})

func TestAnUnkindDriverCausesNoDeadlock(t *testing.T) {
	t.Parallel()
	unkind := slices.Concat(smallChunks, []string{"STANDIN_ONE_QUEUE=1", "STANDIN_DEPTH=6", "STANDIN_FREE_WAITS=1"})
	run(t, "2x2", unkind, twoCommunicators...)
	run(t, "2x2", append(unkind, "STANDIN_DEPTH=1000"), twoCommunicators...)
	run(t, "2,1", unkind, manyGoroutines...)
}

func TestWithoutMemoryOperationsTheHostWaits(t *testing.T) {
	t.Parallel()
	const says = "hold the host until their stream has done its part"
	testkit.Contains(t, runOnStandIn(t, "2,1", append([]string{"STANDIN_MEMOPS=0"}, smallChunks...), append(randomCalls, "10")...), says, "NOT_SUPPORTED")
	testkit.Contains(t, runOnStandIn(t, "2,1", append([]string{"IGNORE_WAITS=1"}, smallChunks...), append(randomExchanges, "4")...), says, "did not wait")
}
