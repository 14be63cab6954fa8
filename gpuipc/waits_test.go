package gpuipc_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// tampered is a driver that ignores the waits made on one line of the source, and has one stream in capture.
// It can also simulate a Free that waits for a stuck GPU, and a range that is reserved but only partly mapped.
type tampered struct {
	cuda.Driver
	line string
}

var captured gpuipc.Stream = 1

func loadTampered() (cuda.Driver, error) {
	d, err := cuda.Load()
	return tampered{d, os.Getenv("REMOVE_WAIT")}, err
}

func (d tampered) removed() bool {
	for depth := 2; d.line != "" && depth < 5; depth++ {
		if _, file, line, _ := runtime.Caller(depth); fmt.Sprint(filepath.Base(file), ":", line) == d.line {
			return true
		}
	}
	return false
}

func (d tampered) WaitFor(s cuda.Stream, e cuda.Event) error {
	if d.removed() {
		return nil
	}
	return d.Driver.WaitFor(s, e)
}

func (d tampered) WaitValue(s cuda.Stream, word cuda.Ptr, value uint32, flush bool) error {
	if d.removed() || os.Getenv("IGNORE_WAITS") != "" {
		return nil
	}
	lastHolds.Store(word/gateBytes, hold{word, value})
	skipsFlush := os.Getenv("NO_FLUSH") == "ever" || os.Getenv("NO_FLUSH") != "" && isSetUp.Load()
	return d.Driver.WaitValue(s, word, value, flush && !skipsFlush)
}

// lastHolds has the value of the latest wait for each gate, by the gate's address.
var lastHolds sync.Map

const gateBytes = 256

type hold struct {
	word  cuda.Ptr
	value uint32
}

// WriteValue, if removed, signals as soon as the hold before it is over. That is as if the proxy did not wait for the stream's work.
func (d tampered) WriteValue(s cuda.Stream, word cuda.Ptr, value uint32) error {
	if d.removed() {
		early, err := d.NewStream()
		if last, exists := lastHolds.Load(word / gateBytes); exists {
			err = cmp.Or(err, d.Driver.WaitValue(early, last.(hold).word, last.(hold).value, false))
		}
		// The write beside the word has the stream run as soon as it would. The wait keeps its next signal from being overwritten with this one.
		return cmp.Or(err, d.Driver.WriteValue(early, word, value), d.DestroyStream(early), d.Driver.WaitValue(s, word, value, false), d.Driver.WriteValue(s, word+4, value))
	}
	if d.dieIfDue(s); signalsUntilOneFails.Add(-1) == 0 {
		return errors.New("the driver refuses this write")
	}
	if pausesAfterSignal.Swap(false) { // as a thread that loses its core
		defer time.Sleep(300 * time.Millisecond)
	}
	return d.Driver.WriteValue(s, word, value)
}

func (d tampered) Capture(s cuda.Stream) (uint64, bool, error) {
	id, isCapturing, err := d.Driver.Capture(s)
	return id, isCapturing || s == cuda.Stream(captured), err
}

var (
	freeHangs            atomic.Bool
	pausesAfterSignal    atomic.Bool
	isSetUp              atomic.Bool
	signalsUntilOneFails atomic.Int64
	rangeBytes           int // if not 0, what is reserved for each allocation
)

func (d tampered) Free(p cuda.Ptr) error {
	if freeHangs.Load() {
		time.Sleep(2 * testkit.Patience)
	}
	return d.Driver.Free(p)
}

// Launch makes a kernel's reads or writes of a peer's memory go 16 bytes astray, if asked to.
func (d tampered) Launch(f cuda.Function, blocks, rows, threads int, parameter []byte, s cuda.Stream) error {
	words := raw.As[cuda.Ptr](parameter)
	first, corrupts := map[string]int{"reads": 0, "writes": gpukernel.MaxBuffers}[os.Getenv("CORRUPT")]
	for i := first; corrupts && i < min(len(words), first+gpukernel.MaxBuffers); i++ {
		if base := cuda.Ptr(lastImport.Load()); base != 0 && words[i] >= base && words[i] < base.Plus(1<<20) {
			words[i] += 16
		}
	}
	return d.Driver.Launch(f, blocks, rows, threads, parameter, s)
}

var lastImport atomic.Uint64

func (d tampered) ImportMemory(h cuda.Handle) (cuda.Ptr, error) {
	p, err := d.Driver.ImportMemory(h)
	lastImport.Store(uint64(p))
	return p, err
}

func (d tampered) CloseImport(p cuda.Ptr) error {
	lastImport.Store(1 << 62)
	return d.Driver.CloseImport(p)
}

func (d tampered) Inspect(p cuda.Ptr) (cuda.Allocation, error) {
	a, err := d.Driver.Inspect(p)
	a.Bytes = cmp.Or(rangeBytes, a.Bytes)
	return a, err
}

// onlyWhenWaitedFor makes the stand-in run nothing of its own accord.
var onlyWhenWaitedFor = []string{"STANDIN_LATE_MS=1000000"}

// jitter has each rank's streams fall behind now and then.
var jitter = []string{"STANDIN_JITTER_US=600"}

// linesOf lists the lines of a file of package gpu that match a pattern.
func linesOf(t *testing.T, file, pattern string) (lines []string) {
	testkit.NeedCheckout(t)
	source := testkit.ReadFile(t, testkit.Path("internal", "gpu", file))
	for i, line := range strings.Split(source, "\n") {
		if regexp.MustCompile(pattern).MatchString(line) {
			lines = append(lines, fmt.Sprint(file, ":", i+1))
		}
	}
	return lines
}

// Each wait of a collective is taken away in turn, and the test of the results must then fail.
func TestEveryWaitIsNeeded(t *testing.T) {
	removeEachWait(t, waitsIn(t, 4, `^\tq\.(signal|hold)\(`, "queue.go"), "2x2", append(randomCalls, "25"))
	removeEachWait(t, waitsIn(t, 1, `\.WaitFor\(`, "queue.go"), "3", backToBack)
}

// waitsIn returns the lines of package gpu's files that match a pattern. There must be at least so many.
func waitsIn(t *testing.T, least int, pattern string, files ...string) (lines []string) {
	for _, file := range files {
		lines = append(lines, linesOf(t, file, pattern)...)
	}
	if len(lines) < least {
		t.Fatalf("only these waits were found: %v", lines)
	}
	return lines
}

func removeEachWait(t *testing.T, lines []string, layout string, command []string) {
	env := slices.Concat(smallChunks, onlyWhenWaitedFor)
	runOnStandIn(t, layout, slices.Concat(env, jitter), command...)
	for _, line := range lines {
		t.Run(line, func(t *testing.T) { goesWrong(t, layout, append(slices.Clip(env), "REMOVE_WAIT="+line), command) })
	}
}

// goesWrong looks for a schedule that gives a wrong result. A stream must pause for longer than a proxy takes to get a core, so the pauses grow.
func goesWrong(t *testing.T, layout string, env, command []string) {
	var output string
	for _, pauses := range []string{"600", "5000", "30000"} {
		output = testkit.StartRanks(t, layout, slices.Concat(standin.Env(t), env, []string{"STANDIN_JITTER_US=" + pauses}), command...).Ends(testkit.AnyStatus)
		if regexp.MustCompile(`wrong elements|wrote outside|got \[|ILLEGAL_ADDRESS`).MatchString(output) {
			return
		}
	}
	t.Errorf("the results are right with %s:\n%s", env[len(env)-1], output)
}

var returnsEarly = register("returns-early", func(ctx context.Context, r *rank) error {
	b, err := filled(ctx, r, make([]float32, 100)...)
	if err := cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream)); err != nil {
		return err
	}
	first, second := b.Slice(0, 50), b.Slice(50, 100)
	whole := gpuipc.At[byte](b.Addr(), 400)
	alltoall := gpuCall{Signature: call.Signature{Kind: call.Alltoall, Type: kernel.Uint8}, Dst: whole, Src: whole, Stream: r.stream, AtOnce: true}
	if err := cmp.Or(gpuipc.SendRecv(ctx, r.Comm, first, 1-r.Rank(), second, 1-r.Rank(), 0, r.stream), alltoall.Run(ctx, r.Comm)); err != nil {
		return err
	}
	other, err := r.NewStream()
	if err := cmp.Or(err, r.Wait(ctx, other)); err != nil {
		return err
	}
	brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	return exitWith(cmp.Or(expect(r.Wait(brief, r.stream), context.DeadlineExceeded, r.Rank()), hier.Barrier(ctx, r.host))) // the kernel never ends
})

func TestACallDoesNotWaitForTheGPU(t *testing.T) {
	runOnStandIn(t, "1,1", []string{"STANDIN_STALL=1"}, returnsEarly...)
	runOnStandIn(t, "2", []string{"STANDIN_STALL=1"}, returnsEarly...)
}
