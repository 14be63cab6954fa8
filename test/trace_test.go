package test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// lock takes the trace's lock, as a rank does while it writes.
func lock(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return file, syscall.Flock(int(file.Fd()), syscall.LOCK_EX)
}

var lockHoldingRank = withTimeout("lock holder", time.Second, func(ctx context.Context, c *hier.Comm) error {
	if c.Rank() == 1 {
		file, err := lock(os.Getenv("HIER_TRACE"))
		if err != nil {
			return err
		}
		defer file.Close()
		stopSelf()
	}
	return repeat(func() error { return hier.Barrier(ctx, c) })
})

func TestAStoppedRankThatHoldsTheTracesLockHangsNobody(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "trace.json")
	ranks := testkit.StartRanks(t, "3", []string{"HIER_TRACE=" + path, "HIER_TIMEOUT=5s"}, lockHoldingRank...)
	allBlame(t, ranks, 1, "timed out")

	testkit.StartRanks(t, "2", []string{"HIER_TRACE=" + path, "HIER_TIMEOUT=1s"}, lockHoldingRank...).Ends(testkit.AnyStatus, "Init", "timed out")
}

var fullDiskRank = testkit.Register("full disk", func(ctx context.Context, _ []string) error {
	c, err := hier.Init(ctx)
	err = errors.Join(err, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 400_000, Max: 400_000}))
	for i := 0; i < 5000 && err == nil; i++ {
		err = hier.Barrier(ctx, c)
	}
	return errors.Join(err, c.Close())
})

func TestATraceThatRunsOutOfRoomStaysValid(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	output, _ := testkit.Run(t, []string{"HIER_TRACE=" + path}, fullDiskRank...)
	testkit.Contains(t, output, "writing the trace", "ulimit -f")
	if text, _ := os.ReadFile(path); !json.Valid(text) {
		t.Errorf("it ends with %q", text[max(0, len(text)-100):])
	}
}

// tracedRank hangs in its first attempt, in a call that rank 1 does not make.
var tracedRank = inWorld("traced", func(ctx context.Context, c *hier.Comm, _ []string) error {
	c.SetName("every\"one")
	for os.Getenv("HIER_RESTARTS") == "0" && c.Rank() == 1 {
		if text, _ := os.ReadFile(os.Getenv("HIER_TRACE")); bytes.Contains(text, []byte(`"Barrier","ph":"B"`)) {
			return syscall.Kill(0, syscall.SIGKILL)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.Join(hier.Barrier(ctx, c), c.Close())
})

func TestATraceShowsCallsInProgressAndKeepsEachAttempt(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "trace.json")
	command := append([]string{testkit.Build(t, "cmd/hiercoll"), "run", "-n", "2", "--max-restarts", "1", "--trace", path}, tracedRank...)
	for range 2 { // a new job replaces it all
		testkit.MustRun(t, nil, command...)
		text := testkit.ReadFile(t, path)
		barriers := map[int]string{}
		for _, e := range testkit.Decode[testkit.Trace](t, text).TraceEvents {
			if e.Name == "Barrier" {
				barriers[e.Pid] += e.Ph
			}
		}
		testkit.Contains(t, text, `"rank 1 (pid`, `"restart 1: rank 1 (pid`, `every\"one: calls (2 ranks)`)
		if len(barriers) != 3 || barriers[1] != "BE" || strings.Contains(text, "restart 2") {
			t.Error(barriers)
		}
	}
}

const traceLimit, traceRoom = 4 << 30, 100_000

// fillingRank leaves traceRoom bytes in the trace, by a hole before its closing brackets. It prints where that begins.
var fillingRank = asRank("filling", func(ctx context.Context, c *hier.Comm, _ []string) (err error) {
	if c.Rank() == 0 {
		const closing = "\n]}\n"
		file, err := lock(os.Getenv("HIER_TRACE"))
		if err != nil {
			return err
		}
		end, seekErr := file.Seek(-int64(len(closing)), io.SeekEnd)
		_, err = file.WriteAt([]byte(closing), traceLimit-traceRoom)
		if err := errors.Join(seekErr, err, file.Close()); err != nil {
			return err
		}
		fmt.Println("hole at", end)
	}
	for i := 0; i < 3000 && err == nil; i++ {
		err = hier.Barrier(ctx, c)
	}
	return err
})

func TestATraceEndsAtItsLimitWithOneWarning(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "trace.json")
	output := testkit.MustRun(t, nil, append([]string{testkit.Build(t, "cmd/hiercoll"), "run", "-n", "3", "--trace", path}, fillingRank...)...)
	var hole int64
	_, rest, _ := strings.Cut(output, "hole at")
	if _, err := fmt.Sscan(rest, &hole); err != nil || strings.Count(output, "limit of 4 GiB") != 1 {
		t.Fatal(output)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.MultiReader(io.LimitReader(file, hole), io.NewSectionReader(file, traceLimit-traceRoom, 1<<30)))
	if err != nil || !json.Valid(text) || int64(len(text))-hole != traceRoom || !bytes.Contains(text[hole:], []byte("Barrier")) {
		t.Errorf("%d bytes follow the hole, and end with %q: %v", int64(len(text))-hole, text[max(0, len(text)-100):], err)
	}
}
