package startup

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func startAll(t *testing.T, addr string, size int, ranks []int, env ...string) (all testkit.Job) {
	for _, rank := range ranks {
		all = append(all, testkit.Start(t, byHand(rank, size, addr, env...), sum...))
	}
	return all
}

func limitFiles(limit int) []string {
	return with("sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, limit), "sh", sum)
}

func dialRoot(t *testing.T, addr string) (conn net.Conn) {
	eventually(t, "rank 0 listens", func() bool {
		conn, _ = net.Dial("tcp", addr)
		return conn != nil
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestAHealthyJobPrintsNothingOfItsOwn(t *testing.T) {
	t.Parallel()
	output := startAll(t, freeAddr(t), 3, []int{2, 1, 0}).Ends(0)
	wantSums(t, output, 3, 3, 3)
	if strings.Count(output, "\n") != 3 {
		t.Error(output)
	}
}

func TestTwoClaimantsOfOneRankAreNamed(t *testing.T) {
	t.Parallel()
	ranks := startAll(t, freeAddr(t), 3, []int{0, 1, 1})
	ranks.Ends(1, "claim to be rank 1", fmt.Sprint("pid ", ranks[1].Process.Pid), fmt.Sprint("pid ", ranks[2].Process.Pid))
}

func TestOneRanksTroubleIsToldToAll(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		culprit      int
		env, command []string
		want         []string
	}{
		"interface":     {1, with("HIER_IFACE=eth9"), sum, with("rank 1:", `HIER_IFACE="eth9"`, "lo (127.0.0.1)")},
		"setting":       {2, with("HIER_SHM=maybe"), sum, with("rank 2:", `HIER_SHM="maybe"`)},
		"root setting":  {0, with("HIER_LEADERS=99"), sum, with("rank 0:", "HIER_LEADERS")},
		"two values":    {1, with("HIER_CHUNK=8k"), sum, with("HIER_CHUNK", "on rank 0", "on rank 1")},
		"size":          {1, with("HIER_SIZE=2"), sum, with("job of 3 ranks", "one of 2")},
		"socket folder": {1, with("HIER_SOCKET_DIR=/no/such/folder"), sum, with("no such file", "HIER_SOCKET_DIR")},
		"long folder":   {1, with("HIER_SOCKET_DIR=/" + strings.Repeat("x", 80)), sum, with("8 bytes too long", "107")},
		"root files":    {0, nil, limitFiles(33), with("rank 0:", "limit is 33 open files", "needs 35", "ulimit -n")},
		"files":         {2, nil, limitFiles(20), with("rank 2:", "limit is 20 open files", "needs 32", "ulimit -n")},
	} {
		t.Run(name, func(t *testing.T) {
			addr := freeAddr(t)
			var ranks testkit.Job
			for rank := range 3 {
				if env := byHand(rank, 3, addr, "HIER_CHUNK=4k"); rank == c.culprit {
					ranks = append(ranks, testkit.Start(t, append(env, c.env...), c.command...))
				} else {
					ranks = append(ranks, testkit.Start(t, env, sum...))
				}
			}
			ranks.Ends(1, c.want...)
		})
	}
}

func TestARankThatNeverArrivesIsNamed(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	root := startAll(t, addr, 4, []int{0})
	// The shortest timeout counts, whichever rank has it.
	append(root, startAll(t, addr, 4, []int{1}, "HIER_TIMEOUT=1s")...).Ends(1, "rank 2: timed out", "ranks 2, 3 of 4")
}

func TestAnAbsentRankZeroIsNamed(t *testing.T) {
	t.Parallel()
	other, free := testkit.Listen(t)
	absent := startAll(t, free, 2, []int{1}, "HIER_TIMEOUT=300ms")
	silent := startAll(t, other.Addr().String(), 2, []int{1}, "HIER_TIMEOUT=300ms")
	append(absent, silent...).Ends(1, "still waiting for rank 0", "rank 0 did not answer at 127.0.0.")
}

func TestARankThatDiesDuringInitIsNamed(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	root := startAll(t, addr, 3, []int{0}, "HIER_TIMEOUT=4s")
	victim := startAll(t, addr, 3, []int{1})[0]
	root[0].Await("still waiting for rank 2")
	victim.Signal(syscall.SIGKILL)
	append(root, startAll(t, addr, 3, []int{2})...).Ends(1, "rank 1: peer failed", "left during Init")
}

func TestATakenPortIsReported(t *testing.T) {
	t.Parallel()
	other, _ := testkit.Listen(t)
	go func() {
		for conn, err := other.Accept(); err == nil; conn, err = other.Accept() {
			defer conn.Close()
			_, _ = io.WriteString(conn, "220 another service\r\n")
		}
	}()
	ranks := startAll(t, other.Addr().String(), 2, []int{0, 1})
	ranks[:1].Ends(1, "is taken", "another port")
	ranks[1:].Ends(1, "not a hiercoll rank")
}

func TestARankOfAnotherJobIsTurnedAway(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	root := startAll(t, addr, 2, []int{0})
	for _, token := range []string{"HIER_TOKEN=other", "HIER_TOKEN="} {
		startAll(t, addr, 2, []int{1}, token, "HOME="+t.TempDir()).Ends(1, "has another key", "HIER_TOKEN")
	}
	wantSums(t, append(root, startAll(t, addr, 2, []int{1})...).Ends(0), 2, 2)
}

// sendHealthChecks calls addr as health checks do, and returns a connection that stays silent.
func sendHealthChecks(t *testing.T, addr string) net.Conn {
	_ = dialRoot(t, addr).Close()
	_, _ = io.WriteString(dialRoot(t, addr), "hello")
	web := dialRoot(t, addr)
	_, _ = io.WriteString(web, "GET / HTTP/1.0\r\n\r\n")
	if answer, _ := io.ReadAll(web); len(answer) > 0 {
		t.Errorf("a stranger was told %q", answer)
	}
	return dialRoot(t, addr)
}

func TestHealthChecksDoNotDisturbStartUp(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	root := testkit.Start(t, byHand(0, 2, addr), limitFiles(64)...)
	silent := sendHealthChecks(t, addr)
	for range 100 { // more than it has descriptors
		dialRoot(t, addr)
	}
	wantSums(t, testkit.Job{root, startAll(t, addr, 2, []int{1})[0]}.Ends(0), 2, 2)
	if answer, _ := io.ReadAll(silent); len(answer) > 0 {
		t.Errorf("a stranger was told %q", answer)
	}
}

func TestInitWorksAgain(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	var ranks testkit.Job
	for rank := range 3 {
		ranks = append(ranks, testkit.Start(t, byHand(rank, 3, addr), with(sum, "-rounds=20")...))
	}
	wantSums(t, ranks.Ends(0), 3, 3, 3)
}

func TestInitWorksAgainAtOnceAfterItFailed(t *testing.T) {
	t.Parallel()
	addr, errs := "@startup-"+rand.Text(), make(chan error)
	for rank := range 3 {
		go func() {
			opts := []hier.Option{hier.WithRank(rank, 3, addr), hier.WithTimeout(20 * time.Second), nil}
			switch rank {
			case 1:
				opts[2] = hier.WithInterface("eth9")
			case 2:
				time.Sleep(100 * time.Millisecond) // so the others know of the failure before it arrives
			}
			if _, err := hier.Init(t.Context(), opts...); !errors.Is(err, hier.ErrInvalid) {
				errs <- errors.Join(errors.New("the first Init should be invalid"), err)
				return
			}
			c, err := hier.Init(t.Context(), opts[:2]...)
			if err == nil {
				err = errors.Join(checkSums(t.Context(), c), c.Close())
			}
			errs <- err
		}()
	}
	for range 3 {
		if err := <-errs; err != nil {
			t.Error(err)
		}
	}
}

func TestACancelledInitEnds(t *testing.T) {
	t.Parallel()
	for rank := range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		_, err := hier.Init(ctx, hier.WithRank(rank, 2, "@startup-"+rand.Text()))
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
}

func TestTheSocketFolderIsLeftEmpty(t *testing.T) {
	t.Parallel()
	dir := testkit.SocketDir(t)
	wantSums(t, startAll(t, freeAddr(t), 2, []int{0, 1}, "HIER_SOCKET_DIR="+dir).Ends(0), 2, 2)
	wantEmpty(t, dir)
}

func wantEmpty(t *testing.T, dir string) {
	t.Helper()
	eventually(t, dir+" is empty", func() bool {
		left, err := os.ReadDir(dir)
		return err == nil && len(left) == 0
	})
}
