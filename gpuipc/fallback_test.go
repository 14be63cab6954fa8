package gpuipc_test

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// withShell runs a line of shell before a command, for what differs between ranks.
func withShell(line string, command ...string) []string {
	return append([]string{"sh", "-c", line + `; exec "$@"`, "sh"}, command...)
}

func TestWithoutIPCTheHostStagesAndSaysWhy(t *testing.T) {
	const warning = "WARN"
	for name, c := range map[string]struct {
		layout, shell string
		says          []string
	}{
		"turned off on one rank": {"2x2", `[ $HIER_RANK = 1 ] && export HIER_GPU_IPC=OFF`, []string{"no IPC: HIER_GPU_IPC is off", "whole buffer to the host"}},
		"each rank sees only its own GPU": {"3", `export CUDA_VISIBLE_DEVICES=$HIER_RANK`,
			[]string{warning, "rank 0 cannot open the IPC handles of rank 1", `does not see that rank's GPU (CUDA_VISIBLE_DEVICES is "0")`}},
		"no peer access on one node": {"2x2", `export STANDIN_PEER_ACCESS=$((1 - HIER_NODE))`,
			[]string{warning, "rank 2 cannot open", "PEER_ACCESS_UNSUPPORTED", "0 | 1", "2 | 3"}},
		"a mapping corrupts reads":  {"3", `[ $HIER_RANK = 1 ] && export CORRUPT=reads`, []string{warning, "changed between the GPUs of ranks 1 and 2", "IOMMU"}},
		"a mapping corrupts writes": {"3", `[ $HIER_RANK = 1 ] && export CORRUPT=writes`, []string{warning, "changed between the GPUs of ranks 2 and ", "IOMMU"}},
		"no handles on one rank":    {"3", `export STANDIN_IPC=$((HIER_RANK != 2))`, []string{warning, "rank 2 cannot export"}},
	} {
		t.Run(name, func(t *testing.T) {
			testkit.Contains(t, runOnStandIn(t, c.layout, smallChunks, withShell(c.shell, append(randomCalls, "25")...)...), c.says...)
		})
	}
}

func TestIPCIsTriedWhateverTheNumbering(t *testing.T) {
	for _, shell := range []string{`export CUDA_VISIBLE_DEVICES=2`, `export CUDA_VISIBLE_DEVICES=$HIER_RANK,$((1 - HIER_RANK))`} {
		output := runOnStandIn(t, "2", nil, withShell(shell, append(randomCalls, "5")...)...)
		if strings.Contains(output, "no IPC") || strings.Contains(output, "WARN") {
			t.Errorf("after %s:\n%s", shell, output)
		}
	}
}

var goroutines = testkit.Register("goroutines", func(ctx context.Context, _ []string) error {
	errs, err := hiertest.Errors(ctx, "3", func(ctx context.Context, host *hier.Comm) error {
		c, err := gpuipc.New(ctx, host, 0)
		if err != nil {
			return err
		}
		r := &rank{Comm: c}
		b, err := filled(ctx, r, int64(c.Rank()), 1)
		return cmp.Or(err, gpuipc.Allreduce(ctx, c, b, b, hier.Sum, 0), holds(ctx, r, b, 3, 3), c.Close())
	})
	return cmp.Or(err, cmp.Or(errs...), leaks())
})

func TestRanksInOneProcessStage(t *testing.T) {
	testkit.Contains(t, testkit.MustRun(t, standin.UnlessRealGPU(t), goroutines...), "in one process, which cannot open its own IPC handles")
}

// reuse frees memory and gets its address again, with and without telling the communicator.
var reuse = register("reuse", func(ctx context.Context, r *rank) error {
	for round := range int32(4) {
		memory, err := r.own(unregistered, 2<<20)
		b := gpuipc.At[int32](memory.Addr(), 1000)
		for range round % 3 {
			err = cmp.Or(err, gpuipc.Register(ctx, r.Comm, b))
		}
		sum := func() error {
			return cmp.Or(gpuipc.Upload(ctx, r.Comm, b, slices.Repeat([]int32{round + 1}, 1000), r.stream),
				gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), holds(ctx, r, b, slices.Repeat([]int32{2 * (round + 1)}, 1000)...))
		}
		for range round % 3 {
			err = cmp.Or(err, sum(), gpuipc.Unregister(ctx, r.Comm, b))
		}
		if err := cmp.Or(err, sum(), r.free(memory)); err != nil {
			return err
		}
	}
	// One rank has a small allocation and the other none.
	small, err := r.own(unregistered, 4096)
	given := small.Slice(0, r.Rank())
	zeros, allocErr := gpuipc.Alloc[int64](ctx, r.Comm, 5)
	empty, emptyErr := gpuipc.Alloc[int64](ctx, r.Comm, 0)
	return cmp.Or(err, allocErr, emptyErr, gpuipc.Register(ctx, r.Comm, given), gpuipc.Unregister(ctx, r.Comm, given), r.free(small),
		holds(ctx, r, zeros, 0, 0, 0, 0, 0), gpuipc.Free(ctx, r.Comm, empty), gpuipc.Free(ctx, r.Comm, zeros))
})

func TestAnAddressMayBeUsedAgain(t *testing.T) {
	testkit.Contains(t, run(t, "2", []string{"HIER_LOG=info"}, reuse...), "go through the staging buffer: an allocation under 2 MiB")
}

var closeAlone = register("close-alone", func(ctx context.Context, r *rank) error {
	memory, err := r.own(unregistered, 2<<20)
	if err := cmp.Or(err, gpuipc.Register(ctx, r.Comm, memory), gpuipc.Bcast(ctx, r.Comm, memory, 0, r.stream)); err != nil {
		return err
	}
	if r.Rank() == 0 {
		fmt.Println(r.Close())
	} else {
		err = cmp.Or(r.Wait(ctx, r.stream), expect(gpuipc.Bcast(ctx, r.Comm, memory, 0, r.stream), hier.ErrPeerFailed, 0, "closed"))
	}
	return exitWith(cmp.Or(err, hier.Barrier(ctx, r.host))) // rank 1 never closes
})

func TestCloseDoesNotNeedTheOthers(t *testing.T) {
	t.Parallel()
	testkit.Contains(t, run(t, "2", nil, closeAlone...), "must not be freed: call Unregister before Close")
}

func TestOverPCIeKernelsOnlyWrite(t *testing.T) {
	output := runOnStandIn(t, "3", append([]string{"STANDIN_NVLINK=0"}, smallChunks...), append(randomCalls, "25")...)
	if testkit.Contains(t, output, "ipc-staged  the GPUs have no NVLink"); strings.Contains(output, "reads another GPU") {
		t.Error(output)
	}
}

func TestAcrossHostBridgesOnlyNVLinkIsUsed(t *testing.T) {
	sysfs := t.TempDir()
	devices := filepath.Join(sysfs, "bus/pci/devices")
	for i, address := range []string{"ffff:00:00.0", "ffff:01:00.0"} {
		device := filepath.Join(sysfs, "devices", fmt.Sprint("pci0000:0", i), address)
		if err := cmp.Or(os.MkdirAll(device, 0o777), os.MkdirAll(devices, 0o777), os.Symlink(device, filepath.Join(devices, address))); err != nil {
			t.Fatal(err)
		}
	}
	testkit.Contains(t, runOnStandIn(t, "2", []string{"SYSFS=" + sysfs, "STANDIN_NVLINK=0"}, append(randomCalls, "5")...), "WARN", "different host bridges")
	testkit.Contains(t, runOnStandIn(t, "2", []string{"SYSFS=" + sysfs}, append(randomCalls, "5")...), "through CUDA IPC")
}

var closeLate = register("close-late", func(ctx context.Context, r *rank) (err error) {
	if r.Rank() == 0 {
		err = r.Close()
	}
	err = cmp.Or(err, hier.Barrier(ctx, r.host), r.Close())
	for err == nil && leaks() != nil {
		time.Sleep(10 * time.Millisecond)
	}
	return err
})

func TestMemoryIsFreedOnceALatePeerCloses(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2", nil, closeLate...)
}
