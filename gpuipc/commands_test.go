package gpuipc_test

import (
	"path/filepath"
	"testing"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestTheExample(t *testing.T) {
	testkit.Contains(t, run(t, "2x2", nil, testkit.Build(t, "examples/gpu")), "averaged 6 layers over 4 ranks", "exchanged halos for 5 steps")
}

func TestBenchOnGPUs(t *testing.T) {
	hiercoll := testkit.Build(t, "cmd/hiercoll")
	for plan, args := range map[string][]string{
		"ipc\n":            {"allreduce", "--alloc", "-d", "all"},
		"ipc-staged\n":     {"reducescatter"},
		"ipc-staged/":      {"allgather", "--layout", "2,1"},
		"host":             {"bcast", "--gpu-ipc", "off"},
		"ipc-staged+host/": {"pingpong", "--layout", "2,1"},
	} {
		command := append([]string{hiercoll, "bench", "--device", "CUDA", "--sizes", "0,100k", "-n", "2", "-w", "0"}, args...)
		testkit.Contains(t, testkit.MustRun(t, standin.UnlessRealGPU(t), command...), plan, "which copies", "Out of bounds values : 0 OK")
	}
}

func TestDoctorNamesTheGPU(t *testing.T) {
	testkit.Contains(t, testkit.MustRun(t, standin.Env(t), testkit.Build(t, "cmd/hiercoll"), "doctor"), "CUDA 11.4: GPU 0 is stand-in")
}

func TestCommandsWithNoDriver(t *testing.T) {
	if standin.RealGPU() {
		t.Skip("this machine has a driver")
	}
	testkit.Need(t, cuda.Supported, "cgo on Linux")
	checkWithNoDriver(t, testkit.Build(t, "cmd/hiercoll"), "there is no NVIDIA driver")
}

func checkWithNoDriver(t *testing.T, hiercoll, why string) {
	testkit.Start(t, nil, hiercoll, "bench", "--device", "cuda", "--json", filepath.Join(t.TempDir(), "none.json")).Ends(1, cuda.Library)
	testkit.Contains(t, testkit.MustRun(t, nil, hiercoll, "topo"), why)
	testkit.Contains(t, testkit.MustRun(t, nil, hiercoll, "doctor"), why)
	testkit.Contains(t, testkit.MustRun(t, nil, hiercoll, "explain", "--device", "cuda"), "overlaps kernels and network")
}
