package run

import (
	"context"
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
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/control/roster"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

const groupPoll = 20 * time.Millisecond

// A localHost is ranks that are children of this process. Each leads a process group.
type localHost struct {
	events  chan<- event
	cleaner *cleaner
	stdin   *os.File // for rank 0

	spec      hostSpec
	shares    [][]int // each rank's CPUs
	ranks     sync.WaitGroup
	reporting sync.Once // see reportDeath
	door      *storeDoor
	roster    *roster.Server // nil unless the job is elastic

	mu      sync.Mutex
	leaders map[int]bool
	open    context.Context // ends with the first signal that ends the job; no rank starts after that
	shut    context.CancelFunc
	// isInGrace lasts from a signal that ends the job until graceOver.
	isInGrace bool
	graceOver context.Context
	kill      context.CancelFunc
}

func (h *localHost) obey(c command) {
	switch {
	case c.Start != nil:
		h.start(*c.Start)
	case c.Replace != nil:
		h.whileOpen(func() { h.runRank(slices.Index(h.spec.Ranks, c.Replace.Rank), config.NewRank, c.Replace.Join) })
	case c.Death != nil:
		h.reportDeath(c.Death.Rank, &c.Death.Exit)
	case c.Store != nil:
		h.door.pass(*c.Store)
	case c.Ends != nil:
		h.roster.Tell(*c.Ends)
	default:
		h.signal(c.Signal)
	}
}

func (h *localHost) start(spec hostSpec) {
	h.spec, h.leaders, h.door = spec, map[int]bool{}, openStoreDoor(h.events)
	h.open, h.shut = context.WithCancel(context.Background())
	h.graceOver, h.kill = context.WithCancel(context.Background())
	debug.SetMaxThreads(2 * config.MaxRanks) // each rank keeps one
	var err error
	if spec.IsElastic {
		h.roster, err = roster.Listen(spec.Token)
	}
	if err == nil {
		h.shares, err = coreShares(spec.Bind, len(spec.Ranks))
	}
	go func() {
		if err != nil {
			h.events <- event{Rank: noRank, Exit: &exitInfo{Status: 1, Text: err.Error()}}
		}
		for i := range h.shares {
			h.ranks.Go(func() { h.runRank(i, strconv.Itoa(spec.Ranks[i]), spec.Join) })
		}
		if spec.IsElastic {
			<-h.open.Done()
		}
		h.ranks.Wait()
		h.roster.Close()
		h.door.close()
		h.events <- event{Done: true}
	}()
}

// whileOpen starts work that the host's end waits for, unless that has begun.
func (h *localHost) whileOpen(work func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.open.Err() == nil {
		h.ranks.Go(work)
	}
}

// reportDeath ends a job that is still in start-up, where the others would wait for a rank that has failed. One report is enough.
func (h *localHost) reportDeath(rank int, exit *exitInfo) {
	h.reporting.Do(func() {
		h.whileOpen(func() {
			if rendezvous.ReportDeath(h.open, launchenv.Launch{Rank: rank, Size: h.spec.Size, Addr: h.spec.Addr}, h.spec.Token, exit.Text) {
				h.events <- event{Rank: noRank, Exit: &exitInfo{
					Status: exit.Status, Signal: true, Text: fmt.Sprintf("rank %d %s before the job had started, and that needs all ranks", rank, exit.Text),
				}}
			}
		})
	})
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

// runRank runs the process in one of the host's places, with these values of HIER_RANK and HIER_JOIN.
func (h *localHost) runRank(index int, rankSetting, join string) {
	// The child inherits this thread's CPUs, and dies with it. Staying locked ends the thread with the goroutine.
	runtime.LockOSThread()
	spec := &h.spec
	rank, isReplacement := spec.Ranks[index], rankSetting == config.NewRank
	process, rosterVariable := h.roster.Expect(func(s roster.State) { h.events <- event{Rank: rank, State: &s} })
	cmd := exec.Command(spec.Program, spec.Args...)
	cmd.SysProcAttr = sys.ChildAttributes()
	cmd.Env = slices.Concat(os.Environ(), h.torchVariables(index), spec.Env, []string{
		config.Rank + "=" + rankSetting, config.Size + "=" + strconv.Itoa(spec.Size), config.Addr + "=" + spec.Addr, config.Token + "=" + spec.Token,
		config.Join + "=" + join, config.Restarts + "=" + strconv.Itoa(spec.Restarts), rosterVariable,
	})
	if spec.Labels != nil {
		cmd.Env = append(cmd.Env, config.Node+"="+spec.Labels[index])
	}
	if rank == 0 && !isReplacement && h.stdin != nil {
		cmd.Stdin = h.stdin
	}
	out, err := capture(cmd, func(lines []byte, stderr bool) { h.events <- event{Rank: rank, Lines: lines, Stderr: stderr} })
	if err == nil {
		err = h.spawn(cmd, h.shares[index])
		out.started()
		defer out.wait()
	}
	if err != nil && isReplacement {
		h.events <- event{Rank: rank, Exit: &exitInfo{Status: statusNotFound, Text: fmt.Sprintf("cannot be replaced: %v%s", err, fixFor(err))}}
		return
	} else if err != nil {
		h.events <- event{Rank: noRank, Exit: &exitInfo{Status: statusNotFound, Text: fmt.Sprintf("cannot start rank %d: %v%s", rank, err, fixFor(err))}}
		return
	}
	h.await(cmd, rank)
	hasJoined := process.Forget()
	exit := exitInfoOf(cmd.ProcessState)
	h.events <- event{Rank: rank, Exit: exit}
	if spec.IsElastic && !isReplacement && !hasJoined && exit.Status != 0 {
		h.reportDeath(rank, exit)
	}

	// What the rank left behind may finish its output, and then ends too.
	h.awaitGrace(cmd.Process.Pid)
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

// await returns when a rank has ended. In a job that goes on without some, it keeps reporting one that is stopped.
func (h *localHost) await(cmd *exec.Cmd, rank int) {
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	watching.Go(func() {
		for h.spec.IsElastic && wire.Sleep(ctx, stoppedPoll) == nil {
			if sys.IsStopped(cmd.Process.Pid) {
				h.events <- event{Rank: rank, IsStopped: true}
			}
		}
	})
	_ = cmd.Wait() // the state says it all
	cancel()
	watching.Wait()
}

// awaitGrace leaves a program its time to save, though the signal has ended the script that had started it.
func (h *localHost) awaitGrace(group int) {
	h.mu.Lock()
	isInGrace := h.isInGrace
	h.mu.Unlock()
	for isInGrace && sys.GroupExists(group) && h.graceOver.Err() == nil {
		time.Sleep(groupPoll)
	}
}

// fixFor returns advice to append to an error from starting a process, or "" if there is none.
func fixFor(err error) string {
	switch {
	case errors.Is(err, syscall.EMFILE):
		return fmt.Sprintf("; the limit is %d open files and each rank takes up to 6 here: raise it with `ulimit -n`", sys.OpenFileLimit())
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
	if h.open.Err() != nil {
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
	if endsJob(signal) {
		h.shut()
	}
	if signal == syscall.SIGKILL {
		h.kill()
	} else if endsJob(signal) && signal != noSignal {
		h.isInGrace = true
	}
	for pid := range h.leaders {
		sys.SignalGroup(pid, signal)
	}
}

func exitInfoOf(state *os.ProcessState) *exitInfo {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return &exitInfo{Status: statusSignal + int(status.Signal()), Signal: true, Text: fmt.Sprintf("was ended by signal %d (%v)", status.Signal(), status.Signal())}
	}
	return &exitInfo{Status: state.ExitCode(), Text: fmt.Sprintf("exited with status %d", state.ExitCode())}
}
