package run

import (
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// SweepFlag is the hidden flag of `hiercoll run` that makes it call Sweep.
const SweepFlag = "as-sweeper"

// A sweeper is a process that tidies up after this one, however it ends. When a
// launcher is killed the kernel ends its ranks, but not what those have started,
// such as the real program under a wrapper script.
type sweeper struct {
	cmd   *exec.Cmd
	input io.Closer

	mu     sync.Mutex
	chores *gob.Encoder
}

// A chore is a folder to remove, or a process group that is to be killed or no longer is.
type chore struct {
	Dir   string
	Group int
	Alive bool
}

func startSweeper() (*sweeper, error) {
	cmd := exec.Command("/proc/self/exe", "run", "--"+SweepFlag)
	cmd.Args[0], cmd.SysProcAttr = os.Args[0], sys.DetachedAttributes()
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot start the process that tidies up after a job: %w%s", err, mend(err))
	}
	return &sweeper{cmd: cmd, input: input, chores: gob.NewEncoder(input)}, nil
}

func (s *sweeper) note(c chore) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.chores.Encode(c) // the job can do without it
}

func (s *sweeper) tempDir() (string, error) {
	dir, err := os.MkdirTemp("", "hiercoll-")
	s.note(chore{Dir: dir})
	return dir, err
}

// finish has the sweeper do its work now.
func (s *sweeper) finish() {
	_ = s.input.Close()
	_ = s.cmd.Wait() // it reports nothing
}

// Sweep collects chores until its input ends, and then does them.
func Sweep(in io.Reader) {
	// A scheduler that ends a job signals all its processes, this one too.
	signal.Ignore(syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP)
	var dirs []string
	groups := map[int]bool{}
	for decoder := gob.NewDecoder(in); ; {
		var c chore
		if decoder.Decode(&c) != nil {
			break
		}
		if c.Dir != "" {
			dirs = append(dirs, c.Dir)
		}
		groups[c.Group] = c.Alive
	}
	for group, alive := range groups {
		if alive {
			sys.SignalGroup(group, syscall.SIGKILL)
		}
	}
	for _, dir := range dirs {
		_ = os.RemoveAll(dir) // there is nobody to tell
	}
}
