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

// CleanupFlag is the hidden flag of `hiercoll run` that makes it call Cleanup.
const CleanupFlag = "as-sweeper"

// A cleaner is a process that tidies up after this one, however it ends. When a
// launcher is killed the kernel ends its ranks, but not what those have started,
// such as the real program under a wrapper script.
type cleaner struct {
	cmd   *exec.Cmd
	input io.Closer

	mu    sync.Mutex
	tasks *gob.Encoder
}

// A cleanupTask is a folder to remove, or a process group that is to be killed or no longer is.
type cleanupTask struct {
	Dir   string
	Group int
	Alive bool
}

func startCleaner() (*cleaner, error) {
	cmd := exec.Command("/proc/self/exe", "run", "--"+CleanupFlag)
	cmd.Args[0], cmd.SysProcAttr = os.Args[0], sys.DetachedAttributes()
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot start the process that tidies up after a job: %w%s", err, fixFor(err))
	}
	return &cleaner{cmd: cmd, input: input, tasks: gob.NewEncoder(input)}, nil
}

func (c *cleaner) record(task cleanupTask) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.tasks.Encode(task) // the job can do without it
}

func (c *cleaner) tempDir() (string, error) {
	dir, err := os.MkdirTemp("", "hiercoll-")
	c.record(cleanupTask{Dir: dir})
	return dir, err
}

// finish has the cleaner do its work now.
func (c *cleaner) finish() {
	_ = c.input.Close()
	_ = c.cmd.Wait() // it reports nothing
}

// Cleanup collects cleanupTasks until its input ends, and then does them.
func Cleanup(in io.Reader) {
	// A scheduler that ends a job signals all its processes, this one too.
	signal.Ignore(syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP)
	var dirs []string
	groups := map[int]bool{}
	for decoder := gob.NewDecoder(in); ; {
		var task cleanupTask
		if decoder.Decode(&task) != nil {
			break
		}
		if task.Dir != "" {
			dirs = append(dirs, task.Dir)
		}
		groups[task.Group] = task.Alive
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
