//go:build system

package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var hugeRank = asRank("huge", func(ctx context.Context, c *hier.Comm, _ []string) error {
	k := oracle.Case{Signature: call.Signature{Type: kernel.Uint8, Count: 1<<31 + 12345}, Size: c.Size()}
	values := make([]uint8, k.Count)
	k.Filler(c.Rank())(values)
	if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil || k.Wrong(c.Rank(), values) > 0 {
		return errors.Join(err, errors.New("the sum is wrong"))
	}
	return nil
})

func TestMoreThanTwoBillionElementsOverBothLevels(t *testing.T) {
	testkit.Need(t, host.MemoryAvailable() > 8<<30, "8 GiB of memory")
	succeed(t, "2,1", nil, hugeRank)
}

func TestAMillionCallsLeaveMemoryFlat(t *testing.T) { succeed(t, "2,1", nil, longRunRank, "1000000") }

func TestTwoThousandSplitsWithFewDescriptors(t *testing.T) {
	succeed(t, "2x2", nil, splittingRank, "2000")
}

func TestWaitingTenSecondsIsPolite(t *testing.T) { succeed(t, "2x2", nil, patientRank, "10s") }

func TestTheInterleavingTestMissesNoWait(t *testing.T) {
	for _, cut := range []struct{ what, file, from, to string }{
		{"for a stage slot's readers", "shm/pipeline.go", "k < f.chunks && n.stageIsFree(k) {", "k < f.chunks {"},
		{"for a result slot's readers", "shm/pipeline.go", "n.addendsAreReady(k) && n.resultIsFree(k)", "n.addendsAreReady(k)"},
		{"for a group sum's readers", "shm/pipeline.go", " && n.allPassed(summed, k-f.groupSum.depth)", ""},
		{"for the network", "shm/pipeline.go", "n.layout.Distributed() && !n.lanePassed(&n.header.crossed, k) || ", ""},
		{"for a failed rank's word", "shm/fence.go", "return n.header.failed.Load() == 0 && n.pass", "return n.pass"},
		{"that two envelopes save", "shm/exchange.go", "int(n.round&1)", "0"},
		{"before sleeping", "shm/node.go", "bell.Ring(ringer)", "_, _ = bell, ringer"},
	} {
		source := testkit.ReadFile(t, testkit.Path(cut.file))
		if !strings.Contains(source, cut.from) {
			t.Fatalf("%s no longer holds %q", cut.file, cut.from)
		}
		mutant := testkit.WriteFile(t, t.TempDir()+"/mutant.go", strings.Replace(source, cut.from, cut.to, 1))
		overlay := testkit.WriteFile(t, t.TempDir()+"/overlay.json", fmt.Sprintf(`{"Replace": {%q: %q}}`, testkit.Path(cut.file), mutant))
		output, _ := testkit.Run(t, nil, "go", "test", "-vet=off", "-overlay", overlay, "-run", "TestForcedInterleavings", testkit.Path("internal", "coll"))
		if t.Logf("without the wait %s: %.200s", cut.what, output); !strings.Contains(output, "--- FAIL: TestForcedInterleavings") {
			t.Error("the test did not fail")
		}
	}
}

const usersProgram = `package main

import (
	"context"
	"fmt"

	"github.com/hiercoll/hiercoll/hier"
)

func main() {
	c, _ := hier.Init(context.Background())
	sum := []int{c.Rank()}
	fmt.Println("sum", hier.Allreduce(context.Background(), c, sum, sum, hier.Sum), sum, c.Close())
}
`

// It installs the last commit, as the README says to.
func TestInstallingOutsideTheCheckout(t *testing.T) {
	for name, fetch := range map[string]string{
		"a git URL":  `git clone -q "file://$CHECKOUT" hiercoll`,
		"an archive": `git -C "$CHECKOUT" archive --prefix hiercoll/ -o "$PWD/hiercoll.tar.gz" HEAD && tar xzf hiercoll.tar.gz`,
	} {
		dir := t.TempDir()
		output := testkit.MustRun(t, []string{"CHECKOUT=" + testkit.Path(), "GOBIN=" + dir + "/bin", "PROGRAM=" + usersProgram}, "env", "-C", dir, "bash", "-ec", fetch+`
			go install -C hiercoll ./cmd/hiercoll
			mkdir mine && cd mine && echo "$PROGRAM" >main.go && go mod init example.com/mine
			go mod edit -replace github.com/hiercoll/hiercoll=../hiercoll && go mod tidy
			../bin/hiercoll bench allreduce -b 8 -e 1M -f 32
			../bin/hiercoll run --layout 2x2 .
			go list -deps . | grep -E 'cobra|gonum|nvml|progressbar' || echo "nothing heavy is linked"`)
		testkit.Contains(t, fmt.Sprintln(name, output), "Out of bounds values : 0 OK", "sum <nil> [6] <nil>", "nothing heavy is linked")
	}
}

// With a cost that grew with the square of the messages, this would outlast the test's patience many times.
var reversedRank = asRank("reversed", func(ctx context.Context, c *hier.Comm, _ []string) (err error) {
	const count = 400_000
	values, requests := make([]int32, count), make([]*hier.Request, count)
	for i := range values {
		if c.Rank() == 0 {
			values[i] = int32(i)
			requests[i] = hier.StartSend(ctx, c, values[i:i+1], 1, i)
		} else {
			requests[i] = hier.StartRecv(ctx, c, values[count-1-i:][:1], 0, count-1-i)
		}
	}
	for i := 0; i < count && err == nil; i++ {
		err = requests[i].Wait()
	}
	if err == nil && (!slices.IsSorted(values) || values[count-1] != count-1) {
		return errors.New("the messages are mixed up")
	}
	return err
})

func TestManyMessagesInReverseOrder(t *testing.T) { succeed(t, "2", nil, reversedRank) }
