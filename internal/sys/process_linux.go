package sys

import (
	"bytes"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxCPUs is the most that Linux can be built for.
const maxCPUs = 8192

// Supported returns nil on systems where hiercoll runs.
func Supported() error { return nil }

// NonBlocking is O_NONBLOCK, where FIFOs need it.
const NonBlocking = syscall.O_NONBLOCK

// OwnPidfd returns a descriptor that becomes readable when this process ends.
func OwnPidfd() (FD, error) {
	fd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return NoFD, os.NewSyscallError("pidfd_open", err)
	}
	return FD(fd), nil
}

// OnExit takes over a pidfd and calls exited when its process ends, unless stop is called first.
func OnExit(pidfd FD, exited func()) (stop func()) {
	_ = unix.SetNonblock(int(pidfd), true) // so that NewFile hands it to Go's poller
	file := os.NewFile(uintptr(pidfd), "pidfd")
	done := make(chan struct{})
	go func() {
		defer close(done)
		rawConn, err := file.SyscallConn()
		if err == nil && rawConn.Read(isReadable) == nil {
			exited()
		}
	}()
	return func() {
		_ = file.Close()
		<-done
	}
}

func isReadable(fd uintptr) bool {
	fds := []PollFD{{FD: FD(fd), Events: Readable}}
	Poll(fds, 0)
	return fds[0].Revents != 0
}

// Affinity lists the CPUs that the calling thread may run on.
func Affinity() ([]int, error) {
	set := unix.NewCPUSet(maxCPUs)
	if err := unix.SchedGetaffinityDynamic(0, set); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	var cpus []int
	for cpu := range maxCPUs {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// SetAffinity confines the calling thread, and the processes that it starts, to cpus.
func SetAffinity(cpus []int) error {
	set := unix.NewCPUSet(maxCPUs)
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	return os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinityDynamic(0, set))
}

// OpenFileLimit is `ulimit -n`.
func OpenFileLimit() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only on a bad argument
	return limit.Cur
}

// ChildAttributes make a process lead a group of its own, and die with the thread
// that starts it. It stays in this session: Linux schedules each session as a
// unit, and a yield hands no CPU to another's processes.
func ChildAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// DetachedAttributes make a process lead a session, which has no terminal.
func DetachedAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }

// IgnoreTerminalStops keeps the terminal from stopping this process and its
// children when they use it from the background. A read then fails with EIO.
func IgnoreTerminalStops() { signal.Ignore(syscall.SIGTTIN, syscall.SIGTTOU) }

// SignalGroup signals the process group that pid leads, if any of it is left.
func SignalGroup(pid int, signal syscall.Signal) { _ = unix.Kill(-pid, signal) }

// The signals of job control.
const (
	TerminalStop = syscall.SIGTSTP
	Suspend      = syscall.SIGSTOP
	Continue     = syscall.SIGCONT
)

// Relayed are the signals that a launcher passes on to its ranks, without ending the job.
var Relayed = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, TerminalStop, Continue}

// SuspendSelf stops this process, until it is continued.
func SuspendSelf() { _ = unix.Kill(os.Getpid(), Suspend) }

// GroupExists reports whether any process is left of the group that pid led.
func GroupExists(pid int) bool { return unix.Kill(-pid, 0) == nil }

// IsStopped reports whether a signal has suspended a process.
func IsStopped(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // one that has ended is not
	return bytes.Contains(status, []byte("\nState:\tT"))
}

// Ancestors calls visit with the environment with which each ancestor of this process was started, nearest
// first, until that returns false. It ends at one that cannot be read, such as another user's.
func Ancestors(visit func(environ []string) bool) {
	for pid := os.Getppid(); pid > 0; {
		environ, environErr := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		status, statusErr := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if environErr != nil || statusErr != nil || !visit(strings.Split(string(environ), "\x00")) {
			return
		}
		_, parent, _ := strings.Cut(string(status), "\nPPid:")
		if _, err := fmt.Sscan(parent, &pid); err != nil {
			return
		}
	}
}

// IsOwnFile reports whether a file belongs to this process's user.
func IsOwnFile(info os.FileInfo) bool { return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() }
