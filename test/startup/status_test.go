//go:build system

package startup

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// stepping works and sums for ever. Each SIGUSR1 makes a rank 50 ms later in every step, and SIGUSR2 makes it skip the call.
var stepping = testkit.Register("stepping", func(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("stepping", flag.ContinueOnError)
	work := flags.Duration("work", 50*time.Millisecond, "how long a step takes")
	if err := flags.Parse(args); err != nil {
		return err
	}
	late, skips := make(chan os.Signal, 9), make(chan os.Signal, 1)
	signal.Notify(late, syscall.SIGUSR1)
	signal.Notify(skips, syscall.SIGUSR2)
	c, err := hier.Init(ctx)
	for step, data := 1, make([]float32, 50_000); err == nil; step++ {
		for time.Sleep(*work + time.Duration(len(late))*50*time.Millisecond); len(skips) > 0; {
			time.Sleep(time.Second)
		}
		if err = hier.Allreduce(ctx, c, data, data, hier.Sum); step == 10 && c.Rank() == 0 {
			fmt.Println("running")
		}
	}
	return err
})

// ask runs `hiercoll status` on a test host, which must have one job. All this runs under netlab, so that it sees no other test's.
func ask(t *testing.T, host int) *status.Job {
	t.Helper()
	began := time.Now()
	output := testkit.MustRun(t, nil, testkit.On(host, nil, hiercoll(t), "status", "--json")...)
	answer := testkit.Decode[struct{ Jobs []*status.Job }](t, output)
	if len(answer.Jobs) != 1 {
		t.Fatal(output)
	}
	t.Logf("after %v: %s", time.Since(began).Round(time.Millisecond), answer.Jobs[0].Summary)
	return answer.Jobs[0]
}

func wantStraggler(t *testing.T, job *status.Job, rank int, cause status.Cause) {
	t.Helper()
	if job.Cause != cause || rank >= 0 && *job.Straggler != rank {
		t.Errorf("%+v", job)
	}
}

// In steps this long, the few milliseconds that a shared core costs a rank are too little to count as slow.
const longSteps = "-work=150ms"

func findEachKindOfStraggler(t *testing.T, rankZero *testkit.Process) {
	rankZero.Await("running")
	time.Sleep(2 * time.Second)
	job := ask(t, 1)
	wantStraggler(t, job, -1, status.None)
	send := func(rank int, signal syscall.Signal) { _ = syscall.Kill(job.Ranks[rank].PID, signal) }

	send(3, syscall.SIGUSR1)
	time.Sleep(2 * time.Second)
	wantStraggler(t, ask(t, 0), 3, status.Slow)
	testkit.Contains(t, testkit.ShellOn(t, 1, hiercoll(t)+" status"), "Rank 3 (pid", "slows the job down", "CAME LAST", "node1")
	testkit.Contains(t, testkit.ShellOn(t, 1, hiercoll(t)+" status --prometheus | grep straggler"), `rank="3",id="3",host="node1"} 1`, `rank="2",id="2",host="node1"} 0`)

	send(0, syscall.SIGSTOP) // the first that is asked
	if job = ask(t, 0); job.Ranks[0].State != status.Stopped {
		t.Errorf("%+v", job)
	}
	wantStraggler(t, job, 0, status.Silent)
	wantStraggler(t, ask(t, 1), 0, status.Silent)
	send(0, syscall.SIGCONT)

	send(1, syscall.SIGUSR2)
	time.Sleep(time.Second)
	if job = ask(t, 1); fmt.Sprint(job.Ranks[3].WaitsFor) != "[1]" || !strings.HasPrefix(job.Ranks[3].Call, "Allreduce(50000 float32") || job.Ranks[3].CallSeconds < 0.5 {
		t.Errorf("%+v", job)
	}
	wantStraggler(t, job, 1, status.Absent)
}

func TestStatusUnderMpirun(t *testing.T) {
	mpirun := testkit.NeedConda(t, "openmpi") + "/bin/mpirun"
	if hiercoll(t); testkit.InNetlab(t, 2, "none") {
		findEachKindOfStraggler(t, testkit.Start(t, nil, with(mpirun, "--allow-run-as-root", "--oversubscribe", "--mca", "plm_ssh_agent", "on",
			"-H", "node0:2,node1:2", "-n", 4, "--map-by", "ppr:2:node", "-x", "HIER_ADDR=node0:29400", stepping, longSteps)...))
	}
}

func TestStatusUnderTorchrun(t *testing.T) {
	torchrun := with(testkit.NeedConda(t, "pytorch")+"/bin/torchrun", "--no-python", "--nproc-per-node=2", "--nnodes=2", "--master-addr=node0")
	if hiercoll(t); testkit.InNetlab(t, 2, "none") {
		testkit.Start(t, nil, testkit.On(1, nil, with(torchrun, "--node-rank=1", stepping, longSteps)...)...)
		findEachKindOfStraggler(t, testkit.Start(t, nil, with(torchrun, "--node-rank=0", stepping, longSteps)...))
	}
}

func TestStatusOfManyRanks(t *testing.T) {
	if hiercoll(t); !testkit.InNetlab(t, 16, "none") {
		return
	}
	var hosts []int
	for rank := range 256 {
		hosts = append(hosts, rank/16)
	}
	ranks := startOn(t, hosts, "node0:29400", nil, with(stepping, "-work=0")...)
	ranks[0].Await("running")
	for _, row := range ask(t, 5).Ranks {
		if !row.State.HasAnswered() {
			t.Errorf("%+v", row)
		}
	}
	ranks[200].Signal(syscall.SIGSTOP)
	wantStraggler(t, ask(t, 5), 200, status.Silent)
	testkit.ShellOn(t, 3, "ip link set eth0 down")
	if job := ask(t, 6); job.Ranks[48].State != status.Unreachable || *job.Straggler != 48 {
		t.Error(job.Summary)
	}
}

func TestOnlyTheJobsUserGetsItsStatus(t *testing.T) {
	if hiercoll(t); !testkit.InNetlab(t, 1, "none") {
		return
	}
	testkit.Contains(t, testkit.ShellOn(t, 0, hiercoll(t)+" status; "+hiercoll(t)+" status --json"), "No job of yours", `"jobs": []`)
	job := testkit.Start(t, nil, run(t, "-n", 2, stepping)...)
	job.Await("running")
	nobody := with("setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
	testkit.Contains(t, testkit.MustRun(t, nil, with(nobody, hiercoll(t), "status")...), "No job of yours")
	address := strings.TrimSpace(testkit.ShellOn(t, 0, "grep -o '@hiercoll-status.*' /proc/net/unix | head -1"))
	testkit.Contains(t, testkit.MustRun(t, nil, with(nobody, reading, address)...), "read 0 bytes")
	if output := testkit.MustRun(t, nil, with(reading, address)...); strings.Contains(output, "read 0 bytes") {
		t.Error(output)
	}
	watching := testkit.Start(t, nil, hiercoll(t), "status", "--watch")
	eventually(t, "it has asked twice", func() bool { return strings.Count(watching.Output(), "CAME LAST") >= 2 })
	watching.Signal(syscall.SIGINT)
	watching.Ends(0)
}

var reading = testkit.Register("reading", func(_ context.Context, args []string) error {
	conn, err := net.Dial("unix", args[0])
	if err == nil {
		n, _ := io.Copy(io.Discard, conn)
		fmt.Println("read", n, "bytes")
	}
	return err
})

func TestASlowRankGetsOneWarning(t *testing.T) {
	t.Parallel()
	start := func(env ...string) testkit.Job {
		ranks := testkit.StartRanks(t, "2,1", env, stepping...)
		ranks[0].Await("running")
		return ranks
	}
	slow, tolerant, balanced := start(), start("HIER_SLOW_RANK=60 %"), start()
	slow[2].Signal(syscall.SIGUSR1)
	tolerant[2].Signal(syscall.SIGUSR1)
	began := time.Now()
	slow[0].Await("rank 2 (pid")
	t.Logf("after %v: %s", time.Since(began).Round(time.Second), slow[0].Output())
	time.Sleep(11 * time.Second)
	for _, p := range slices.Concat(slow, tolerant, balanced) {
		if warnings := strings.Count(p.Output(), "WARN"); warnings > 1 || (warnings == 1) != (p == slow[0]) {
			t.Error(p.Output())
		}
	}
}
