package testkit

import (
	"bytes"
	"crypto/rand"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// Patience is how long a test waits for anything, before it calls that a hang.
const Patience = 2 * time.Minute

// A Process is a child of the test. It is killed, with its group, when the test ends.
type Process struct {
	*exec.Cmd
	// Ended is when it exited. It is valid after Wait.
	Ended time.Time

	t    testing.TB
	done chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Start starts a command, with env on top of the test's environment.
func Start(t testing.TB, env []string, command ...string) *Process {
	t.Helper()
	p := &Process{Cmd: exec.Command(command[0], command[1:]...), t: t, done: make(chan struct{})}
	p.Env, p.Stdout, p.Stderr = slices.Concat(os.Environ(), env), p, p
	p.SysProcAttr, p.WaitDelay = sys.ChildAttributes(), time.Second
	if err := p.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = p.Cmd.Wait() // the state says it all
		p.Ended = time.Now()
		close(p.done)
	}()
	t.Cleanup(p.Kill)
	return p
}

// Run is Start and Wait. It returns both streams of output, as one.
func Run(t testing.TB, env []string, command ...string) (output string, status int) {
	t.Helper()
	p := Start(t, env, command...)
	status = p.Wait()
	return p.Output(), status
}

// MustRun is Run for a command that has to succeed.
func MustRun(t testing.TB, env []string, command ...string) string {
	t.Helper()
	output, status := Run(t, env, command...)
	if status != 0 {
		t.Fatalf("%q exited with %d:\n%s", command, status, output)
	}
	return output
}

// StartRanks starts a command once for each rank of a layout, with no launcher.
func StartRanks(t testing.TB, layout string, env []string, command ...string) (ranks []*Process) {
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

// On returns the command that runs another, with env, on a host of netlab. The process is that command's own.
func On(host string, env []string, command ...string) []string {
	target, _ := os.ReadFile(os.Getenv("NETLAB") + "/" + host) // nsenter fails and says so
	dir, _ := os.Getwd()
	return slices.Concat([]string{"nsenter", "--target", strings.TrimSpace(string(target)), "--net", "--uts", "--mount", "--ipc", "env", "-C", dir}, env, command)
}

// Write takes the process's output.
func (p *Process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

// Output is what the process has printed so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Wait returns the exit status, or -1 if a signal ended the process.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		p.Signal(syscall.SIGQUIT) // a Go program then shows where it hangs
		time.Sleep(time.Second)
		p.t.Fatalf("%q hangs:\n%s", p.Args, p.Output())
	}
	return p.ProcessState.ExitCode()
}

// Await waits until the process has printed text.
func (p *Process) Await(text string) {
	p.t.Helper()
	for deadline := time.Now().Add(Patience); ; time.Sleep(2 * time.Millisecond) {
		ended := p.HasEnded()
		if strings.Contains(p.Output(), text) {
			return
		}
		if ended || time.Now().After(deadline) {
			p.t.Fatalf("%q did not print %q:\n%s", p.Args, text, p.Output())
		}
	}
}

// HasEnded reports whether Wait would return at once.
func (p *Process) HasEnded() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Signal signals the process alone.
func (p *Process) Signal(signal syscall.Signal) { _ = p.Process.Signal(signal) }

// Kill ends the process and its group.
func (p *Process) Kill() {
	if !p.HasEnded() {
		sys.SignalGroup(p.Process.Pid, syscall.SIGKILL)
		<-p.done
	}
}

// Contains fails the test unless text holds every part.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
