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

// A localSite is ranks that are children of this process. Each leads a process group.
type localSite struct {
	events  chan<- event
	sweeper *sweeper
	stdin   *os.File // for rank 0

	mu      sync.Mutex
	leaders map[int]bool
	stopped bool
}

func (s *localSite) start(o order) {
	s.leaders = map[int]bool{}
	debug.SetMaxThreads(2 * config.MaxRanks) // each rank keeps one
	go func() {
		var ranks sync.WaitGroup
		shares, err := coreShares(o.Bind, len(o.Ranks))
		if err != nil {
			s.events <- event{Rank: noRank, Exit: &ending{Status: 1, Text: err.Error()}}
		}
		for i, cpus := range shares {
			ranks.Go(func() { s.runRank(o, i, cpus) })
		}
		ranks.Wait()
		s.events <- event{Done: true}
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

func (s *localSite) runRank(o order, index int, cpus []int) {
	// The child inherits this thread's CPUs, and dies with it. Staying locked ends the thread with the goroutine.
	runtime.LockOSThread()
	rank := o.Ranks[index]
	cmd := exec.Command(o.Program, o.Args...)
	cmd.SysProcAttr = sys.ChildAttributes()
	cmd.Env = slices.Concat(os.Environ(), o.Env, []string{config.Rank + "=" + strconv.Itoa(rank)})
	if o.Labels != nil {
		cmd.Env = append(cmd.Env, config.Node+"="+o.Labels[index])
	}
	if rank == 0 && s.stdin != nil {
		cmd.Stdin = s.stdin
	}
	out, err := capture(cmd, func(lines []byte, stderr bool) { s.events <- event{Rank: rank, Lines: lines, Stderr: stderr} })
	if err == nil {
		err = s.spawn(cmd, cpus)
		out.started()
		defer out.wait()
	}
	if err != nil {
		s.events <- event{Rank: noRank, Exit: &ending{Status: statusNotFound, Text: fmt.Sprintf("cannot start rank %d: %v%s", rank, err, mend(err))}}
		return
	}
	_ = cmd.Wait() // the state says it all
	s.events <- event{Rank: rank, Exit: endingOf(cmd.ProcessState)}

	// What the rank left behind may finish its output, and then ends too.
	select {
	case <-out.drained:
	case <-time.After(lingerTime):
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	sys.SignalGroup(cmd.Process.Pid, syscall.SIGKILL)
	delete(s.leaders, cmd.Process.Pid)
	s.sweeper.note(chore{Group: cmd.Process.Pid})
}

func mend(err error) string {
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

func (s *localSite) spawn(cmd *exec.Cmd, cpus []int) error {
	if len(cpus) > 0 {
		if err := sys.SetAffinity(cpus); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return errors.New("the job is stopping")
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	s.leaders[cmd.Process.Pid] = true
	s.sweeper.note(chore{Group: cmd.Process.Pid, Alive: true})
	return nil
}

func (s *localSite) signal(signal syscall.Signal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	for pid := range s.leaders {
		sys.SignalGroup(pid, signal)
	}
}

func endingOf(state *os.ProcessState) *ending {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return &ending{statusSignal + int(status.Signal()), true, fmt.Sprintf("was ended by signal %d (%v)", status.Signal(), status.Signal())}
	}
	return &ending{Status: state.ExitCode(), Text: fmt.Sprintf("exited with status %d", state.ExitCode())}
}
