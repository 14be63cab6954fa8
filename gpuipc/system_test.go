//go:build system

package gpuipc_test

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestManyCallsOnManyLayouts(t *testing.T) {
	for _, layout := range []string{"2", "5", "9", "2x4", "4,2,3", "3x2:cyclic", "6x4"} {
		t.Run(layout, func(t *testing.T) { run(t, layout, smallChunks, append(randomCalls, "100")...) })
	}
}

func TestManyMessagesOnManyLayouts(t *testing.T) {
	for _, layout := range []string{"6", "3x2:cyclic"} {
		t.Run(layout, func(t *testing.T) {
			run(t, layout, smallChunks, append(randomCalls, "18", "blockwise")...)
			run(t, layout, smallChunks, append(randomExchanges, "20")...)
		})
	}
}

func TestBlocksGoAsMessagesBesideGPUDirect(t *testing.T) {
	testkit.Contains(t, runOnStandIn(t, "2x2", withNIC("sound"), append(randomCalls, "6", "blockwise")...), "through GPUDirect RDMA")
}

// The pieces have their real sizes here, and the Alltoall takes two rounds.
func TestLargeMessages(t *testing.T) {
	hiercoll := testkit.Build(t, "cmd/hiercoll")
	for _, kind := range []string{"alltoall", "sendrecv"} {
		command := []string{hiercoll, "bench", kind, "--device", "cuda", "--sizes", "40000008", "-n", "1", "-w", "0", "--in-place"}
		testkit.Contains(t, run(t, "2,1", nil, command...), "host/direct", "Out of bounds values : 0 OK")
	}
}

// crowd has more messages under way than the host sends eagerly, and receives them in the reverse order.
var crowd = register("crowd", func(ctx context.Context, r *rank) error {
	const count = 8000
	b, err := filled(ctx, r, noise(2*count, r.Rank())...)
	var messages []gpucall.Message
	for i := range count {
		messages = append(messages, gpucall.Message{Sends: true, Peer: 1 - r.Rank(), Tag: i, Data: spanOf(b.Slice(i, i+1))})
	}
	for i := count - 1; i >= 0; i-- {
		messages = append(messages, gpucall.Message{Peer: 1 - r.Rank(), Tag: i, Data: spanOf(b.Slice(count+i, count+i+1))})
	}
	return cmp.Or(err, r.Core().Exchange(ctx, call.SendRecv, messages, cuda.Stream(r.stream)),
		holds(ctx, r, b.Slice(count, 2*count), noise(count, 1-r.Rank())...))
})

func TestThousandsOfMessagesInOneCall(t *testing.T) { run(t, "2", nil, crowd...) }

func TestSettingsOfTheHostApply(t *testing.T) {
	for _, setting := range []string{"HIER_SHM=off", "HIER_LEADERS=2", "HIER_LINEAR=on", "HIER_CHUNK=64", "HIER_ALLREDUCE=pairwise", "HIER_BCAST=scatter-allgather", "GOMAXPROCS=1"} {
		t.Run(setting, func(t *testing.T) {
			run(t, "2x3", slices.Concat(smallChunks, []string{setting}), append(randomCalls, "25")...)
		})
	}
}

// The chunks and the staging buffer have their real sizes here, and the vector takes several windows.
func TestLargeVectors(t *testing.T) {
	hiercoll := testkit.Build(t, "cmd/hiercoll")
	for _, args := range [][]string{{"allreduce"}, {"allreduce", "--alloc"}, {"allgather"}, {"reducescatter"}} {
		for _, layout := range []string{"3", "2x2"} {
			command := slices.Concat([]string{hiercoll, "bench"}, args, []string{"--device", "cuda", "--sizes", "70000008", "-n", "1", "-w", "0", "--in-place"})
			testkit.Contains(t, run(t, layout, nil, command...), "Out of bounds values : 0 OK")
		}
	}
}

func TestCommandsWithoutCgo(t *testing.T) {
	testkit.NeedCheckout(t)
	hiercoll := filepath.Join(t.TempDir(), "hiercoll")
	testkit.MustRun(t, []string{"CGO_ENABLED=0"}, "go", "build", "-o", hiercoll, testkit.Path("cmd", "hiercoll"))
	checkWithNoDriver(t, hiercoll, "built without cgo")
}

func TestADeathAtEveryStep(t *testing.T) {
	every := 1
	if standin.RealGPU() { // where each rank takes a second to start
		every = 3
	}
	for _, c := range [][]string{
		{"2x2", "0", "staged"}, {"2x2", "3", "registered"}, {"3", "0", "staged"}, {"3", "1", "registered"}, {"2,1", "1", "staged", "HIER_GPU_IPC=off"},
	} {
		t.Run(strings.Join(c, " "), func(t *testing.T) {
			t.Parallel()
			if steps := killAtSteps(t, c[0], c[1], c[2], every, c[3:]...); steps < 3 {
				t.Errorf("two calls have only %d steps", steps)
			}
		})
	}
}

// The codec and the chunks in flight are the host's.
var compressed = register("compressed", func(ctx context.Context, r *rank) error {
	b, err := filled(ctx, r, slices.Repeat([]float32{1}, 300_000)...)
	err = cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Avg, r.stream), holds(ctx, r, b, slices.Repeat([]float32{1}, b.Len())...), r.Close())
	fmt.Println("saved:", r.Stats().BytesSaved > r.Stats().BytesSent/2)
	return err
})

func TestCompressionStatsAndTheTraceReachGPUs(t *testing.T) {
	trace := filepath.Join(t.TempDir(), "trace.json")
	testkit.Contains(t, run(t, "2x2", []string{"HIER_COMPRESS=bf16", "HIER_TRACE=" + trace, "HIER_LOG=info"}, compressed...), "saved: true", `"method": "ipc"`)
	files, _ := filepath.Glob(strings.TrimSuffix(trace, ".json") + "*")
	testkit.Contains(t, testkit.ReadFile(t, files[0]), "Allreduce(300000 float32, Avg, on a GPU)", "between nodes", `"compression":"bf16"`)
}
