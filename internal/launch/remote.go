package launch

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// AgentCommand is the hidden command that runs a host's share of a job.
//
// The launcher writes commands to its input as JSON: so arguments need no quoting,
// and the token is on no command line. The end of the input ends the ranks.
const AgentCommand = "agent"

// eventMark starts an agent's lines, and tells them from what a login script prints.
const eventMark = "hiercoll-event-1 "

type command struct {
	Start  *order         `json:",omitempty"`
	Signal syscall.Signal `json:",omitempty"`
}

// A remoteSite is ranks under an agent.
type remoteSite struct {
	commands chan command
	abandon  chan struct{}
	once     sync.Once
}

func dial(j *Job, index int, events chan<- event) site {
	s := &remoteSite{commands: make(chan command, 2), abandon: make(chan struct{})}
	host := j.Hosts[index]
	words := slices.Concat(j.SSH, []string{host, shellQuote(j.Agent) + " " + AgentCommand})
	if host == "localhost" {
		words = []string{j.Agent, AgentCommand}
	}
	go func() {
		runtime.LockOSThread() // ssh dies with this thread
		if err := s.serve(exec.Command(words[0], words[1:]...), index, events); err != nil {
			events <- event{Rank: noRank, Exit: &ending{Status: 1, Signal: true, Text: fmt.Sprintf(
				"lost or could not reach host %s: %v; check that `%s %s` logs in without a prompt, and that hiercoll is at %s there (see --agent)",
				host, err, strings.Join(j.SSH, " "), host, j.Agent)}}
		}
		events <- event{Done: true}
	}()
	return s
}

func (s *remoteSite) serve(cmd *exec.Cmd, index int, events chan<- event) error {
	cmd.SysProcAttr = sys.ChildAttributes()
	var partial []byte
	out, err := capture(cmd, func(lines []byte, stderr bool) {
		if stderr {
			events <- event{Rank: noRank, Lines: lines, Stderr: true}
			return
		}
		for line := range bytes.Lines(lines) {
			if partial = append(partial, line...); bytes.HasSuffix(line, []byte("\n")) {
				events <- parseEvent(partial, index)
				partial = nil
			}
		}
	})
	if err != nil {
		return err
	}
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	out.started()
	defer out.wait()
	if err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	stop := make(chan struct{})
	defer close(stop)
	go s.send(input, stop)
	select {
	case err = <-ended:
	case <-s.abandon:
		sys.SignalGroup(cmd.Process.Pid, syscall.SIGKILL)
		err = <-ended
	}
	return err
}

func (s *remoteSite) send(input io.Writer, stop <-chan struct{}) {
	for {
		select {
		case c := <-s.commands:
			_ = json.NewEncoder(input).Encode(c) // if the agent is gone, ssh ends and says so
		case <-stop:
			return
		}
	}
}

func parseEvent(line []byte, host int) event {
	e := event{host: host}
	if _, text, marked := bytes.Cut(line, []byte(eventMark)); !marked || json.Unmarshal(text, &e) != nil {
		return event{Rank: noRank, Lines: line, Stderr: true}
	}
	return e
}

func (s *remoteSite) start(o order) { s.commands <- command{Start: &o} }

func (s *remoteSite) signal(signal syscall.Signal) {
	select {
	case s.commands <- command{Signal: signal}:
	default: // the host takes none
	}
	if signal == syscall.SIGKILL {
		s.once.Do(func() { time.AfterFunc(lingerTime, func() { close(s.abandon) }) })
	}
}

func shellQuote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

// reachableName is the name by which all hosts reach the first.
func reachableName(hosts []string) string {
	name := hosts[0][strings.LastIndex(hosts[0], "@")+1:]
	if own, err := os.Hostname(); name == "localhost" && len(hosts) > 1 && err == nil {
		return own
	}
	return name
}
