package elastic

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// last is the value of the last line that starts with a name, or "".
func last(p *testkit.Process, name string) string {
	values := append([]string{""}, testkit.Matches(`^`+name+`: (.*)$`, p.Output())...)
	return values[len(values)-1]
}

func eventually(t *testing.T, holds func() bool, describe func() string) {
	t.Helper()
	if !testkit.Eventually(holds) {
		t.Fatal("it never came about:\n" + describe())
	}
}

// A job is processes that run summingRank, with no launcher.
type job struct {
	*testing.T
	env     []string
	command []string
	// all has the first ranks in order, and then the new ones. Live are those that should be in the world.
	all, live testkit.Job
}

func startJob(t *testing.T, layout string, env []string, args ...string) *job {
	j := &job{T: t, env: append([]string{"HIER_JOIN=@elastic-" + rand.Text(), "HIER_TOKEN=" + rand.Text()}, env...), command: slices.Concat(summingRank, args)}
	j.adopt(testkit.StartRanks(t, layout, j.env, j.command...)...)
	j.awaitGroup()
	return j
}

func (j *job) adopt(ranks ...*testkit.Process) {
	j.all, j.live = append(j.all, ranks...), append(j.live, ranks...)
}

func (j *job) startNew(node int) {
	j.adopt(testkit.Start(j.T, slices.Concat(j.env, []string{"HIER_RANK=new", "HIER_NODE=" + strconv.Itoa(node)}), j.command...))
}

func (j *job) forget(p *testkit.Process) {
	j.live = slices.DeleteFunc(j.live, func(other *testkit.Process) bool { return other == p })
}

func (j *job) strike(signal syscall.Signal, ranks ...*testkit.Process) {
	for _, p := range ranks {
		p.Signal(signal)
		j.forget(p)
	}
}

func (j *job) outputs() (text string) {
	for i, p := range j.all {
		lines := slices.Collect(strings.Lines(p.Output()))
		text += fmt.Sprintf("process %d, live %t, ended %t:\n%s\n", i, slices.Contains(j.live, p), p.HasEnded(), strings.Join(lines[max(0, len(lines)-12):], ""))
	}
	return text
}

// awaitGroup waits until the live processes, and no others, have summed in one world. Its ranks must be in the order of their IDs.
func (j *job) awaitGroup() {
	j.Helper()
	eventually(j.T, func() bool {
		var ids []int
		for _, p := range j.live {
			if p.HasEnded() {
				j.Fatalf("a rank has ended:\n%s", j.outputs())
			}
			id, _ := strconv.Atoi(last(p, "id"))
			ids = append(ids, id)
		}
		slices.Sort(ids)
		return !slices.ContainsFunc(j.live, func(p *testkit.Process) bool { return last(p, "group") != fmt.Sprint(ids) })
	}, j.outputs)
}

// finish has the live processes end, and checks that they end well.
func (j *job) finish() {
	j.Helper()
	j.awaitGroup()
	j.live[0].Signal(syscall.SIGUSR1)
	for _, p := range j.live {
		if p.Wait() != 0 {
			j.Fatalf("a rank has failed:\n%s", j.outputs())
		}
	}
	for _, p := range j.all {
		if strings.Contains(p.Output(), "WRONG") {
			j.Fatal(p.Output())
		}
	}
}
