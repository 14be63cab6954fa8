package run

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

// A localHost is ranks that are children of this process. Each leads a process group.
type localHost struct {
	events  chan<- event
	cleaner *cleaner
	stdin   *os.File // for rank 0

	mu      sync.Mutex
	leaders map[int]bool
	stopped bool
}

func (h *localHost) start(spec hostSpec) {
	h.leaders = map[int]bool{}
	debug.SetMaxThreads(2 * config.MaxRanks) // each rank keeps one
	go func() {
		var ranks sync.WaitGroup
		shares, err := coreShares(spec.Bind, len(spec.Ranks))
		if err != nil {
			h.events <- event{Rank: noRank, Exit: &exitInfo{Status: 1, Text: err.Error()}}
		}
		for i, cpus := range shares {
			ranks.Go(func() { h.runRank(spec, i, cpus) })
		}
		ranks.Wait()
		h.events <- event{Done: true}
	}()
}

// coreShares gives each rank its CPUs, or none if it is not to be bound.
func coreShares(bind string, ranks int) ([][]int, error) {
	machine, err := topo.Read("/")
	switch {
	case err != nil && bind == BindCore:
		return nil, fmt.Errorf("cannot bind ranks: %w; use --bind none", err)
	case err != nil, bind == BindNone, bind != BindCore && ranks > len(machine.Allowed):
		return make([][]int, ranks), nil
	}
	return host.Shares(machine, ranks), nil
}

func (h *localHost) runRank(spec hostSpec, index int, cpus []int) {
	// The child inherits this thread's CPUs, and dies with it. Staying locked ends the thread with the goroutine.
	runtime.LockOSThread()
	rank := spec.Ranks[index]
	cmd := exec.Command(spec.Program, spec.Args...)
	cmd.SysProcAttr = sys.ChildAttributes()
	cmd.Env = slices.Concat(os.Environ(), spec.Env, []string{config.Rank + "=" + strconv.Itoa(rank)})
	if spec.Labels != nil {
		cmd.Env = append(cmd.Env, config.Node+"="+spec.Labels[index])
	}
	if rank == 0 && h.stdin != nil {
		cmd.Stdin = h.stdin
	}
	out, err := capture(cmd, func(lines []byte, stderr bool) { h.events <- event{Rank: rank, Lines: lines, Stderr: stderr} })
	if err == nil {
		err = h.spawn(cmd, cpus)
		out.started()
		defer out.wait()
	}
	if err != nil {
		h.events <- event{Rank: noRank, Exit: &exitInfo{Status: statusNotFound, Text: fmt.Sprintf("cannot start rank %d: %v%s", rank, err, fixFor(err))}}
		return
	}
	_ = cmd.Wait() // the state says it all
	h.events <- event{Rank: rank, Exit: exitInfoOf(cmd.ProcessState)}

	// What the rank left behind may finish its output, and then ends too.
	select {
	case <-out.drained:
	case <-time.After(lingerTime):
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	sys.SignalGroup(cmd.Process.Pid, syscall.SIGKILL)
	delete(h.leaders, cmd.Process.Pid)
	h.cleaner.record(cleanupTask{Group: cmd.Process.Pid})
}

// fixFor returns advice to append to an error from starting a process, or "" if there is none.
func fixFor(err error) string {
	switch {
	case errors.Is(err, syscall.EMFILE):
		return fmt.Sprintf("; the limit is %d open files and each rank takes 5 here: raise it with `ulimit -n`", sys.OpenFileLimit())
	case errors.Is(err, syscall.ENOEXEC):
		return "; a script needs a #! line, and a binary must be built for this machine"
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, os.ErrNotExist):
		return "; the program, and a script's interpreter, must be at the same path on every host"
	}
	return ""
}

func (h *localHost) spawn(cmd *exec.Cmd, cpus []int) error {
	if len(cpus) > 0 {
		if err := sys.SetAffinity(cpus); err != nil {
			return err
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.stopped {
		return errors.New("the job is stopping")
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	h.leaders[cmd.Process.Pid] = true
	h.cleaner.record(cleanupTask{Group: cmd.Process.Pid, Alive: true})
	return nil
}

func (h *localHost) signal(signal syscall.Signal) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stopped = true
	for pid := range h.leaders {
		sys.SignalGroup(pid, signal)
	}
}

func exitInfoOf(state *os.ProcessState) *exitInfo {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return &exitInfo{statusSignal + int(status.Signal()), true, fmt.Sprintf("was ended by signal %d (%v)", status.Signal(), status.Signal())}
	}
	return &exitInfo{Status: state.ExitCode(), Text: fmt.Sprintf("exited with status %d", state.ExitCode())}
}
