package testkit

import (
	"crypto/rand"
	"net"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/plan"
)

// A Job is processes that run side by side, such as a world's ranks in order.
type Job []*Process

// StartRanks starts a command once for each rank of a layout, with no launcher.
func StartRanks(t testing.TB, layout string, env []string, command ...string) (ranks Job) {
	t.Helper()
	nodeOf, err := plan.ParseSpec(layout)
	if err != nil {
		t.Fatal(err)
	}
	job := []string{"HIER_SIZE=" + strconv.Itoa(len(nodeOf)), "HIER_ADDR=@testkit-" + rand.Text(), "HIER_TOKEN=" + rand.Text()}
	for rank, node := range nodeOf {
		own := []string{"HIER_RANK=" + strconv.Itoa(rank), "HIER_NODE=" + strconv.Itoa(node)}
		ranks = append(ranks, Start(t, slices.Concat(job, own, env), command...))
	}
	return ranks
}

// Await waits until every process has printed text.
func (j Job) Await(text string) {
	for _, p := range j {
		p.t.Helper()
		p.Await(text)
	}
}

// Signal signals every process.
func (j Job) Signal(signal syscall.Signal) {
	for _, p := range j {
		p.Signal(signal)
	}
}

// Ends is Process.Ends for every process. It joins their output.
func (j Job) Ends(status int, parts ...string) (output string) {
	for _, p := range j {
		p.t.Helper()
		output += p.Ends(status, parts...)
	}
	return output
}

// Listen holds a port of 127.0.0.1 until the test ends. So the same port of 127.0.0.2 is free, and given to nobody else.
func Listen(t testing.TB) (listener net.Listener, free string) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener, strings.Replace(listener.Addr().String(), "127.0.0.1", "127.0.0.2", 1)
}
