// Package standin gives tests a stand-in for libcuda, so that GPU code runs on any
// machine, across real processes. It shows behaviour, and nothing about speed.
//
// It is stricter than the driver. Device addresses fault on the host. Work runs as
// late as the driver's rules allow. Each access of a kernel is checked, and what
// NVIDIA's manual calls undefined ends the process with status 70.
//
// These variables change the machine that it simulates:
//
//	STANDIN_GPUS         how many GPUs there are (4); CUDA_VISIBLE_DEVICES takes their numbers
//	STANDIN_CAPABILITY   their major compute capability (7)
//	STANDIN_PEER_ACCESS  0: a GPU cannot map another's memory
//	STANDIN_NVLINK       0: the GPUs have only PCIe, and a kernel that reads another is reported
//	STANDIN_IPC          0: no memory can be exported
//	STANDIN_MEMOPS       0: streams cannot write or wait for a value
//	STANDIN_LATE_MS      when work runs that nothing waits for (20)
//	STANDIN_JITTER_US    the longest of the pauses that streams make at random (0)
//	STANDIN_ONE_QUEUE    1: all streams share a hardware queue, so work that waits holds up all that was queued later
//	STANDIN_DEPTH        how much work a stream holds before a call that adds more blocks (1020)
//	STANDIN_FREE_WAITS   1: a free waits until the GPU is idle, and holds up every other call meanwhile
//	STANDIN_STALL        1: kernels that move data never end
//	STANDIN_FLUSH        0: the writes of a network device cannot be flushed
//	STANDIN_PEERMEM      1: memory that is readied for RDMA can be registered by its address, even with Soft-RoCE
package standin

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// building keeps the tests of one process from writing one file.
var building sync.Mutex

// Env returns the environment in which a child process loads the stand-in.
func Env(t testing.TB) []string {
	t.Helper()
	testkit.NeedCheckout(t)
	compiler := testkit.NeedProgram(t, "g++", "g++")
	testkit.Need(t, cuda.Supported, "cgo on Linux")
	building.Lock()
	dir, err := build(compiler)
	building.Unlock()
	if err != nil {
		t.Fatal(err)
	}
	return []string{"LD_LIBRARY_PATH=" + dir, "CUDA_VISIBLE_DEVICES=0,1,2,3"}
}

// RealGPU reports whether this machine has a GPU.
func RealGPU() bool {
	_, err := cuda.Load()
	return err == nil
}

// UnlessRealGPU is Env, or nothing if this machine has a GPU.
func UnlessRealGPU(t testing.TB) []string {
	t.Helper()
	if RealGPU() {
		return nil
	}
	return Env(t)
}

// build returns the folder of the library, which is kept for as long as its sources are the same.
func build(compiler string) (string, error) {
	home := testkit.Path("internal", "gpu", "cuda", "standin", "libcuda")
	sources, _ := filepath.Glob(filepath.Join(home, "*")) // the pattern is good
	hash := sha256.New()
	var unit strings.Builder // one unit compiles fastest
	for _, path := range append(sources, testkit.Path("internal", "gpu", "cuda", "driver.h"), testkit.Path("internal", "gpu", "gpukernel", "kernels.cu")) {
		text, err := os.ReadFile(path)
		if err != nil {
			return "", err
		}
		hash.Write(text)
		if strings.HasSuffix(path, ".cc") {
			fmt.Fprintf(&unit, "#include %q\n", filepath.Base(path))
		}
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "hiercoll", "standin", fmt.Sprintf("%.8x", hash.Sum(nil)))
	library := filepath.Join(dir, cuda.Library)
	if _, err := os.Stat(library); err == nil {
		return dir, nil
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return "", err
	}
	// Other packages' tests may be building it too.
	draft := fmt.Sprint(library, ".", os.Getpid())
	cmd := exec.Command(compiler, "-std=c++17", "-O1", "-Wall", "-Werror", "-Wno-unknown-pragmas", "-ffp-contract=off", "-fno-strict-aliasing",
		"-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wl,-soname,"+cuda.Library, "-I", home, "-o", draft, "-x", "c++", "-", "-ldl")
	cmd.Stdin = strings.NewReader(unit.String())
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("compiling the stand-in for libcuda: %w\n%s", err, output)
	}
	return dir, os.Rename(draft, library)
}
