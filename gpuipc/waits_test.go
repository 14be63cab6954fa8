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
	"sync/atomic"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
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
	if waitsUntilOneFails.Add(-1) == 0 {
		return errors.New("the driver refuses this wait")
	}
	return d.Driver.WaitFor(s, e)
}

func (d tampered) Done(s cuda.Stream) (bool, error) {
	if d.removed() {
		return true, nil
	}
	return d.Driver.Done(s)
}

func (d tampered) Capturing(s cuda.Stream) (bool, error) {
	capturing, err := d.Driver.Capturing(s)
	return capturing || s == cuda.Stream(captured), err
}

var (
	freeHangs          atomic.Bool
	waitsUntilOneFails atomic.Int64
	queuedCopies       atomic.Int64
	rangeBytes         int // if not 0, what is reserved for each allocation
)

func (d tampered) Copy(dst, src cuda.Ptr, bytes int, s cuda.Stream) error {
	queuedCopies.Add(1)
	return d.Driver.Copy(dst, src, bytes, s)
}

func (d tampered) Free(p cuda.Ptr) error {
	if freeHangs.Load() {
		time.Sleep(2 * testkit.Patience)
	}
	return d.Driver.Free(p)
}

// Launch makes a kernel's reads or writes of a peer's memory go 16 bytes astray, if asked to.
func (d tampered) Launch(f cuda.Function, blocks, threads int, parameter []byte, s cuda.Stream) error {
	words := raw.As[cuda.Ptr](parameter)
	half := map[string][]cuda.Ptr{"reads": words[:min(len(words), gpukernel.MaxBuffers)], "writes": words[min(len(words), gpukernel.MaxBuffers):]}[os.Getenv("CORRUPT")]
	for i, p := range half {
		if base := cuda.Ptr(lastImport.Load()); p >= base && p < base.Plus(1<<20) {
			half[i] = p.Plus(16)
		}
	}
	return d.Driver.Launch(f, blocks, threads, parameter, s)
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

// linesOf lists the lines of a file of package gpucomm that match a pattern.
func linesOf(t *testing.T, file, pattern string) (lines []string) {
	testkit.NeedCheckout(t)
	source := testkit.ReadFile(t, testkit.Path("internal", "gpu", "gpucomm", file))
	for i, line := range strings.Split(source, "\n") {
		if regexp.MustCompile(pattern).MatchString(line) {
			lines = append(lines, fmt.Sprint(file, ":", i+1))
		}
	}
	return lines
}

// Each wait of a collective is taken away in turn, and the test of the results must then fail.
func TestEveryWaitIsNeeded(t *testing.T) {
	removeEachWait(t, waitsIn(t, 7, `e\.(follow|barrierOnStreams|await)\(`, "execution.go", "pipeline.go"), "2x2", append(randomCalls, "25"))
}

// waitsIn returns the lines of gpucomm's files that match a pattern. There must be at least so many.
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
	runOnStandIn(t, layout, env, command...)
	for _, line := range lines {
		t.Run(line, func(t *testing.T) {
			output := testkit.StartRanks(t, layout, slices.Concat(standin.Env(t), env, []string{"REMOVE_WAIT=" + line}), command...).Ends(testkit.AnyStatus)
			if !regexp.MustCompile("wrong elements|wrote outside|ILLEGAL_ADDRESS").MatchString(output) {
				t.Errorf("the results are right without this wait:\n%s", output)
			}
		})
	}
}

var returnsEarly = register("returns-early", func(ctx context.Context, r *rank) error {
	b, err := filled(ctx, r, make([]float32, 100)...)
	if err := cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream)); err != nil {
		return err
	}
	first, second := b.Slice(0, 50), b.Slice(50, 100)
	if err := cmp.Or(gpuipc.SendRecv(ctx, r.Comm, first, 1-r.Rank(), second, 1-r.Rank(), 0, r.stream), gpuipc.Alltoall(ctx, r.Comm, b, b, r.stream)); err != nil {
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

func TestACallOnOneNodeDoesNotWaitForTheGPU(t *testing.T) {
	runOnStandIn(t, "2", []string{"STANDIN_STALL=1"}, returnsEarly...)
}
