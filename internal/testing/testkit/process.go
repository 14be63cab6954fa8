package testkit

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// Patience is how long a test waits for anything, before it calls that a hang.
const Patience = 2 * time.Minute

// AnyStatus has Ends accept every exit status, and a signal.
const AnyStatus = -2

// A Process is a child of the test. It is killed, with its group, when the test ends.
type Process struct {
	*exec.Cmd
	// Ended is when it exited. It is valid after Wait.
	Ended time.Time

	t    testing.TB
	env  []string // what Start has added, which tells ranks and jobs apart
	done chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Start starts a command, with env on top of the test's environment.
func Start(t testing.TB, env []string, command ...string) *Process {
	t.Helper()
	p := &Process{Cmd: exec.Command(command[0], command[1:]...), t: t, env: slices.Clone(env), done: make(chan struct{})}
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
	return Start(t, env, command...).MustSucceed()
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

// MustSucceed is Wait for a process that has to exit with 0. It returns the output.
func (p *Process) MustSucceed() string {
	p.t.Helper()
	if status := p.Wait(); status != 0 {
		p.t.Fatalf("%q exited with %d:\n%s", p.Args, status, p.Output())
	}
	return p.Output()
}

// Ends waits, and checks the exit status and that the output holds every part. It returns the output.
func (p *Process) Ends(status int, parts ...string) string {
	p.t.Helper()
	if got := p.Wait(); got != status && status != AnyStatus {
		p.t.Errorf("%q with %q exited with %d, not %d:\n%s", p.Args, p.env, got, status, p.Output())
	}
	Contains(p.t, p.Output(), parts...)
	return p.Output()
}

// Await waits until the process has printed text.
func (p *Process) Await(text string) {
	p.t.Helper()
	hasPrinted := func() bool { return strings.Contains(p.Output(), text) }
	if !Eventually(func() bool { return p.HasEnded() || hasPrinted() }) || !hasPrinted() {
		p.t.Fatalf("%q did not print %q:\n%s", p.Args, text, p.Output())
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

// Eventually polls until a condition holds, and reports whether that was within Patience.
func Eventually(holds func() bool) bool {
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
