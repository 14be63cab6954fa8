package startup

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// showPorts prints the ports of its TCP sockets that are not connections. /proc/net/tcp would miss the closed port.
var showPorts = testkit.Register("show ports", func(ctx context.Context, _ []string) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	if err := checkSums(ctx, c); err != nil {
		return err
	}
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if _, err := unix.Getpeername(fd); err == nil {
			continue
		}
		switch own, _ := unix.Getsockname(fd); own := own.(type) {
		case *unix.SockaddrInet4:
			fmt.Println("port", own.Port)
		case *unix.SockaddrInet6:
			fmt.Println("port", own.Port)
		}
	}
	return hier.Barrier(ctx, c)
})

var rangesTried atomic.Int32

// freeRange finds ports below the ephemeral ones, and below those of Slurm's jobs, that only this test uses.
func freeRange(t *testing.T, count int) config.PortRange {
	const first, width, ranges = 10000, 50, 190
search:
	for range ranges {
		start := first + width*((os.Getpid()+int(rangesTried.Add(1)))%ranges)
		guard, err := net.Listen("unix", "@ports-test-"+strconv.Itoa(start))
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = guard.Close() })
		for port := start; port < start+count; port++ {
			listener, err := net.Listen("tcp", ":"+strconv.Itoa(port))
			if err != nil {
				continue search
			}
			_ = listener.Close()
		}
		return config.PortRange{First: uint16(start), Last: uint16(start + count - 1)}
	}
	t.Fatal("no range of ports is free")
	return config.PortRange{}
}

func portsSetting(r config.PortRange) []string { return with("HIER_PORTS=" + r.String()) }

// wantPorts checks that the output of showPorts has so many ports, all different and all in the range.
func wantPorts(t *testing.T, output string, r config.PortRange, count int) {
	t.Helper()
	ports := slices.Compact(slices.Sorted(slices.Values(testkit.Matches(`^port (\d+)`, output))))
	if len(ports) != count || slices.ContainsFunc(ports, func(text string) bool {
		port, _ := strconv.Atoi(text)
		return port < int(r.First) || port > int(r.Last)
	}) {
		t.Errorf("want %d ports in %v:\n%s", count, r, output)
	}
}

// runOnTwoHosts starts four ranks under two agents of this machine.
func runOnTwoHosts(t *testing.T, env []string, more ...any) *testkit.Process {
	return testkit.Start(t, env, with(hiercoll(t), "run", "--ssh", `sh -c 'eval "$2"' ssh`, "-H", "127.0.0.1:2,127.0.0.2:2", with(more...))...)
}

// The later rounds find the ports in TIME_WAIT.
func TestRanksFillARangeThatIsJustLargeEnough(t *testing.T) {
	t.Parallel()
	r := freeRange(t, 12)
	for range 3 {
		wantPorts(t, testkit.StartRanks(t, "3x2", portsSetting(r), showPorts...).Ends(0), r, 12)
	}
}

func TestJobsShareARange(t *testing.T) {
	t.Parallel()
	r := freeRange(t, 18)
	var ranks testkit.Job
	for range 3 {
		ranks = append(ranks, testkit.StartRanks(t, "3x1", portsSetting(r), with(sum, "--hold")...)...)
	}
	ranks.Await("has the sums")
	testkit.StartRanks(t, "3x1", portsSetting(r), sum...).Ends(1, "HIER_PORTS="+r.String()+" has too few free ports", "a rank needs 2 ports")
	ranks.Signal(syscall.SIGKILL)
}

func TestAllRanksHearOfARangeThatIsOnePortShort(t *testing.T) {
	t.Parallel()
	testkit.StartRanks(t, "2x2", portsSetting(freeRange(t, 7)), sum...).Ends(1, "HIER_PORTS", "a rank needs 2 ports")
}

func TestRanksLeaveTheJoinPortAlone(t *testing.T) {
	t.Parallel()
	r := freeRange(t, 4)
	env := with(portsSetting(r), fmt.Sprint("HIER_JOIN=127.0.0.1:", r.First))
	testkit.StartRanks(t, "2x1", env, sum...).Ends(1, "too few free ports")
}

func TestRunKeepsToTheRange(t *testing.T) {
	t.Parallel()
	r := freeRange(t, 9) // rank 0's listener takes one, and has closed when the ports are shown
	wantPorts(t, runOnTwoHosts(t, nil, "--ports", strings.Replace(r.String(), "-", " : ", 1), showPorts).Ends(0), r, 8)
	wantPorts(t, runOnTwoHosts(t, nil, "-x", portsSetting(r), showPorts).Ends(0), r, 8)
	r = freeRange(t, 11) // each agent keeps one more, for replacements
	wantPorts(t, runOnTwoHosts(t, portsSetting(r), "--min-ranks", 3, "--max-replacements", 1, showPorts).Ends(0), r, 10)
	r.Last = r.First
	runOnTwoHosts(t, portsSetting(r), "--min-ranks", 3, "--max-replacements", 1, showPorts).Ends(1, "HIER_PORTS", "too few free ports")
}

// The range holds a silent program and another job, on ports where the ranks look for rank 0.
func TestSlurmsRanksFindRankZeroInTheRange(t *testing.T) {
	t.Parallel()
	r := freeRange(t, 10)
	silent, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", r.First))
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	testkit.StartRanks(t, "2x1", portsSetting(r), with(sum, "--hold")...).Await("has the sums")
	var ranks testkit.Job
	for _, rank := range []string{"1", "0"} {
		ranks = append(ranks, testkit.Start(t, with(portsSetting(r), "HIER_TOKEN=secret", "SLURM_PROCID="+rank, "SLURM_STEP_NUM_TASKS=2",
			"SLURM_STEP_NUM_NODES=2", "SLURM_JOB_ID=7", "SLURM_STEP_ID=0", "SLURM_STEP_NODELIST=127.0.0.1"), showPorts...))
	}
	wantPorts(t, ranks.Ends(0), r, 4)
}

// A relay stands in for the store of PyTorch or MPI.
type relay struct {
	value string
	isSet chan struct{}
}

func (*relay) Shared() string { return "" }

func (s *relay) Share(ctx context.Context, value string) (string, error) {
	if !strings.Contains(value, `"Secret":""`) { // only rank 0 has one
		s.value = value
		close(s.isSet)
	}
	select {
	case <-s.isSet:
		return s.value, nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// initThroughAStore starts a group of two ranks in this process. It returns what rank 0 has shared, and each rank's error.
func initThroughAStore(t *testing.T, r config.PortRange) (shared string, errs []error) {
	store, outcomes := &relay{isSet: make(chan struct{})}, make(chan error)
	for rank := range 2 {
		go func() {
			c, err := hier.Init(t.Context(), func(o *config.Options) { o.Store = store },
				hier.WithSetting(config.Rank, strconv.Itoa(rank)), hier.WithSetting(config.Size, "2"), hier.WithSetting(config.Ports, r.String()))
			if err == nil {
				t.Cleanup(func() { _ = c.Close() })
			}
			outcomes <- err
		}()
	}
	errs = []error{<-outcomes, <-outcomes}
	return store.value, errs
}

func TestAGroupsRankZeroPicksFromTheRange(t *testing.T) {
	t.Parallel()
	r := freeRange(t, 5)
	shared, errs := initThroughAStore(t, r)
	if errs[0] != nil || errs[1] != nil {
		t.Fatal(errs)
	}
	port := testkit.Matches(`"Port":"(\d+)"`, shared)[0]
	wantPorts(t, "port "+port, r, 1)

	last, err := net.Listen("tcp", "127.0.0.1:"+port)
	if err != nil {
		t.Fatal(err)
	}
	defer last.Close()
	_, errs = initThroughAStore(t, r)
	for _, err := range errs {
		testkit.Contains(t, fmt.Sprint(err), "HIER_PORTS="+r.String()+" has too few free ports")
	}
}
