//go:build system

package gpuipc_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// withNIC gives the ranks a network that reaches the stand-in's memory through its dma-buf.
// Its fault, if it is not "sound", is rank 3's.
func withNIC(fault string, env ...string) []string {
	return slices.Concat(smallChunks, onlyWhenWaitedFor, env, []string{"NIC=" + fault})
}

func init() {
	fault, usual, load := os.Getenv("NIC"), transport.Providers, cuda.Load
	if fault == "" {
		return
	} else if os.Getenv(config.Rank) != "3" {
		fault = "sound"
	}
	transport.Providers = func(settings *config.Values) []transport.Provider {
		tcp := usual(settings)[len(usual(settings))-1]
		return []transport.Provider{nic{tcp, fault}, tcp}
	}
	cuda.Load = func() (cuda.Driver, error) {
		d, err := load()
		return watched{d}, err
	}
}

type nic struct {
	transport.Provider
	fault string
}

func (nic) Capabilities() transport.Capabilities {
	return transport.Capabilities{Name: "nic", Hardware: "NIC", JoinBytes: inter.DivisibleBytes}
}

func (n nic) ProbeGPU(transport.Channel) error {
	return map[string]error{"far": errors.New("no port is near")}[n.fault]
}

func (n nic) Open(group *control.Group, channels []transport.Channel, log *zap.Logger) ([]inter.Transport, error) {
	if n.fault == "down" {
		return nil, errors.New("the port is down")
	}
	channels = slices.Clone(channels)
	for i := range channels {
		channels[i].Name = "nic " + channels[i].Name
	}
	transports, err := n.Provider.Open(group, channels, log)
	if err != nil || len(channels) == 0 || channels[0].GPU == nil {
		return transports, err
	} else if n.fault == "refuses" {
		return nil, errors.New("the memory cannot be registered")
	}
	for i, channel := range channels {
		contents, mapErr := syscall.Mmap(int(channel.GPU.DMABuf), 0, len(channel.Memory), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
		transports[i], err = dma{transports[i], n.fault, channel.Memory, contents}, cmp.Or(err, mapErr)
	}
	return transports, err
}

type dma struct {
	inter.Transport
	fault            string
	memory, contents []byte
}

func (d dma) at(b []byte) []byte { return d.contents[raw.Address(b)-raw.Address(d.memory):][:len(b)] }

func (d dma) Send(w *wait.Waiter, to int, data []byte) (int, error) {
	if d.fault == "drops" {
		return len(data), nil
	} else if d.fault == "dies" && isSetUp.Load() {
		os.Exit(0)
	}
	return d.Transport.Send(w, to, d.at(data))
}

// onArrival, if set, runs when a whole message has reached this rank's GPU.
var onArrival func()

func (d dma) Recv(w *wait.Waiter, from int, into []byte) (int, error) {
	n, err := d.Transport.Recv(w, from, d.at(into))
	if d.fault == "corrupts" && n > 0 {
		d.at(into)[0]++
	}
	if n == len(into) && onArrival != nil {
		onArrival()
	}
	return n, err
}

func (d dma) Close() {
	d.Transport.Close()
	_ = syscall.Munmap(d.contents) // leaks would show it
}

// watched counts the kernels that read or write pinned memory.
type watched struct{ cuda.Driver }

var hostCopies atomic.Int64

func (d watched) Launch(f cuda.Function, blocks, rows, threads int, parameter []byte, s cuda.Stream) error {
	if os.Getenv("NIC") == "faults" && os.Getenv(config.Rank) == "3" && isSetUp.Load() {
		return errors.New("the GPU has fallen off the bus")
	}
	if words := raw.As[cuda.Ptr](parameter); len(words) > 2*gpukernel.MaxBuffers && isSetUp.Load() {
		for _, p := range []cuda.Ptr{words[0], words[gpukernel.MaxBuffers]} {
			if a, err := d.Inspect(p); err == nil && !a.OnDevice {
				hostCopies.Add(1)
			}
		}
	}
	return d.Driver.Launch(f, blocks, rows, threads, parameter, s)
}

var directCalls = register("direct-calls", func(ctx context.Context, r *rank) error {
	isSetUp.Store(true)
	err := matchOracle(ctx, r)
	fmt.Println("copied through the host:", hostCopies.Load())
	return err
})

func TestGPUDirectCopiesNothingThroughTheHost(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"2x2", "2,3,2", "5x1"} {
		output := runOnStandIn(t, layout, withNIC("sound"), append(directCalls, "25")...)
		testkit.Contains(t, output, "meet through GPUDirect RDMA")
		if strings.Count(output, "through the host: 0\n") != strings.Count(output, "through the host:") {
			t.Errorf("%s:\n%s", layout, output)
		}
	}
	// Only such long chunks take the ring and the chain.
	testkit.Contains(t, runOnStandIn(t, "3x1", withNIC("sound", "HIER_CHUNK=18k"), append(directCalls, "25")...), "ring")
}

func TestExplainCountsWhatGPUDirectSends(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2,3,2", withNIC("sound"), counted...)
}

func TestThePinnedPathStaysIfGPUDirectFails(t *testing.T) {
	t.Parallel()
	for says, env := range map[string][]string{
		"HIER_GPU_DIRECT is off":                         withNIC("sound", "HIER_GPU_DIRECT= No "),
		"a setting forces an algorithm":                  withNIC("sound", "HIER_ALLREDUCE=pairwise"),
		"a setting has the nodes talk over TCP":          withNIC("sound", "HIER_NET=tcp"),
		"on rank 0, the GPU's streams cannot flush":      withNIC("sound", "STANDIN_FLUSH=0"),
		"on rank 0, the nodes talk over TCP":             withNIC("down"),
		"on rank 3, no port is near":                     withNIC("far"),
		"on rank 3, the memory cannot be registered (!)": withNIC("refuses"),
		"on rank 1, a pattern was changed (!)":           withNIC("corrupts"),
		"on rank 1, nothing arrived for (!)":             withNIC("drops", "HIER_TIMEOUT=6s"),
		"a pattern was changed (!)":                      withNIC("sound", "NO_FLUSH=ever"),
	} {
		says, warns := strings.CutSuffix(says, " (!)")
		t.Run(says, func(t *testing.T) {
			t.Parallel()
			output := runOnStandIn(t, "2x2", env, append(directCalls, "5")...)
			testkit.Contains(t, output, "meet through pinned host memory", says)
			if strings.Contains(output, "skips the attempt") != warns || strings.Contains(output, "through the host: 0\n") {
				t.Errorf("want a warning only if it was tried, and copies on every rank:\n%s", output)
			}
		})
	}
}

func TestEveryFlushAndWaitOfGPUDirectIsNeeded(t *testing.T) {
	t.Parallel()
	lines := waitsIn(t, 2, `^\t\t\tq\.(signal|hold)\(`, "queue.go")
	for _, line := range []string{"NO_FLUSH=in-calls", "REMOVE_WAIT=" + lines[0], "REMOVE_WAIT=" + lines[1]} {
		goesWrong(t, "4x1", withNIC("sound", line), append(directCalls, "25")) // on two nodes, few sums are sent on
	}
}

var directFails = register("direct-fails", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 100_000)
	isSetUp.Store(true)
	err = cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), r.Wait(ctx, r.stream))
	if r.Rank() == 3 {
		return exitWith(cmp.Or(expect(err, err, 3, r.args[0]), hier.Barrier(ctx, r.host)))
	}
	err = expect(err, hier.ErrPeerFailed, 3, r.args[0])
	_ = hier.Barrier(ctx, r.host) // it fails if the rank has died
	return exitWith(err)
})

func TestAFailureUnderGPUDirectNamesItsRank(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "3x2", withNIC("dies"), append(directFails, "")...)
	runOnStandIn(t, "3x2", withNIC("faults"), append(directFails, "fallen off the bus")...)
}

// stuckKernel has rank 2's next kernel never end, once a message has reached it in the trial, or else in a call.
var stuckKernel = testkit.Register("stuck-kernel", func(ctx context.Context, args []string) error {
	host, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	stall := func() { _ = os.Setenv("STANDIN_STALL", "1") } // the name is valid
	if host.Rank() == 2 && args[0] == "New" {
		onArrival = stall
	}
	c, err := gpuipc.New(ctx, host, 0)
	if err == nil {
		b, allocErr := gpuipc.Alloc[float32](ctx, c, 100_000)
		if host.Rank() == 2 {
			stall()
		}
		err = cmp.Or(allocErr, gpuipc.Allreduce(ctx, c, b, b, hier.Sum, 0), c.Wait(ctx, 0))
	}
	return report(expect(err, hier.ErrTimeout, 2, "gpuipc: "+args[0]))
})

func TestAStuckKernelUnderGPUDirectNamesItsRank(t *testing.T) {
	t.Parallel()
	for _, call := range []string{"New", "Wait"} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			awaitReports(t, testkit.StartRanks(t, "3x1", append(standin.Env(t), withNIC("sound", "HIER_TIMEOUT=4s")...), append(stuckKernel, call)...))
		})
	}
}

var stoppedLeader = register("stopped-leader", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 100_000)
	// Rank 1 leads no lane, and waits only for rank 0. The delay has it time out first.
	delay := sync.OnceFunc(func() { time.Sleep(time.Second) })
	onArrival = map[int]func(){0: delay, 2: func() { _ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) }}[r.Rank()] // it is this process
	return report(expect(cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, 0), r.Wait(ctx, 0)), hier.ErrTimeout, 2))
})

func TestAStoppedLeaderIsNamedByRanksOutsideItsLane(t *testing.T) {
	t.Parallel()
	awaitReports(t, testkit.StartRanks(t, "2x2", append(standin.Env(t), withNIC("sound", "HIER_TIMEOUT=4s", "HIER_LEADERS=1")...), stoppedLeader...)[1:2])
}

// Soft-RoCE takes no dma-buf, and registers the stand-in's memory only if that plays nvidia-peermem.
func TestGuestGPUDirectOverVerbs(t *testing.T) {
	if os.Getenv("RDMA_VM") == "" {
		t.Skip("it runs under scripts/rdma-vm: see .ci/suites/gpu")
	}
	env := []string{"HIER_CHUNK=8k", "HIER_LOG=info", "HIER_GPU_DIRECT=force"}
	output := runOnStandIn(t, "2,2,2", append(env, "STANDIN_PEERMEM=1"), append(directCalls, "10")...)
	testkit.Contains(t, output, "meet through GPUDirect RDMA")
	if lanes := regexp.MustCompile(`"on_gpu": ?true.*"copied": ?0,`).FindAllString(output, -1); len(lanes) != 6 {
		t.Errorf("%d of 6 leaders sent from their GPUs with no copy:\n%s", len(lanes), output)
	}
	testkit.Contains(t, runOnStandIn(t, "1,1", env, append(directCalls, "2")...), "skips the attempt", "ibv_reg_dmabuf_mr", "or load nvidia-peermem")
	testkit.Contains(t, runOnStandIn(t, "1,1", nil, append(directCalls, "2")...), "no GPUDirect RDMA: on rank 0, no RDMA port is behind one PCIe switch")
}
