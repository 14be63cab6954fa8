package run

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// AgentCommand is the hidden command that runs a host's share of a job.
//
// The launcher writes commands to its input: so arguments need no quoting, and
// the token is on no command line. The end of the input ends the ranks.
const AgentCommand = "agent"

// eventMark starts an agent's lines, and tells them from what a login script prints.
const eventMark = "hiercoll-event-1 "

// openSSHOptions refuse a terminal, which would echo the token. They give up on a silent host only after the ranks have, so that those say why.
func openSSHOptions(silenceLimit time.Duration) string {
	const interval = 10 * time.Second
	count := int64(math.MaxInt32)
	if silenceLimit > 0 {
		count = int64(silenceLimit/interval) + 2
	}
	return fmt.Sprintf(" -T -x -o ServerAliveInterval=%.0f -o ServerAliveCountMax=%d", interval.Seconds(), count)
}

// spareCommands is room for more than a host that reads them ever has waiting, beside four for each rank.
const spareCommands = 64

// A remoteHost is ranks under an agent.
type remoteHost struct {
	index    int
	events   chan<- event
	commands chan command
	// answered gets a value at the agent's first event, and finished is set at its last.
	answered chan struct{}
	finished bool
	partial  []byte

	abandoned context.Context
	abandon   context.CancelFunc
}

func dial(a *attempt, index int) hostRunner {
	j, events := a.Job, a.events
	h := &remoteHost{index: index, events: events, commands: make(chan command, spareCommands+4*len(j.NodeOf)), answered: make(chan struct{}, 1)}
	h.abandoned, h.abandon = context.WithCancel(context.Background())
	host := j.Hosts[index]
	go func() {
		if err := h.serve(a, host); err != nil {
			events <- event{Rank: noRank, Exit: &exitInfo{Status: 1, Signal: true, isHostLost: true, Text: fmt.Sprintf(
				"lost or could not reach host %s: %v; check that `%s %s` logs in without a prompt, "+
					"and that this version of hiercoll is at %s there (see --agent)", host, err, j.SSH, host, j.Agent)}}
		}
		events <- event{Done: true, host: index}
	}()
	return h
}

func (j *Job) agentOn(index int) *exec.Cmd {
	host, args := j.Hosts[index], j.agentArgs(index)
	if host == "localhost" {
		return exec.Command(j.Agent, args...)
	}
	ssh := j.SSH
	if name, _, _ := strings.Cut(ssh, " "); filepath.Base(name) == "ssh" {
		ssh += openSSHOptions(j.SilenceLimit)
	}
	line := shellQuote(j.Agent) + " " + AgentCommand
	for _, arg := range args[1:] {
		line += " " + shellQuote(arg)
	}
	return exec.Command("sh", "-c", "exec "+ssh+` "$@"`, "--ssh", host, line)
}

func (h *remoteHost) serve(a *attempt, host string) error {
	cmd := a.agentOn(h.index)
	cmd.SysProcAttr = sys.DetachedAttributes() // so that ssh fails where it would prompt
	out, err := capture(cmd, h.receive)
	if err != nil {
		return err
	}
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	out.started()
	if err == nil {
		go h.send(input)
		a.cleaner.record(cleanupTask{Group: cmd.Process.Pid, Alive: true})
		err = h.await(cmd, host, a.LoginTimeout)
		a.cleaner.record(cleanupTask{Group: cmd.Process.Pid})
	}
	h.abandon()
	out.wait()
	if err == nil && !h.finished {
		return errors.New("what ran there is not hiercoll's agent")
	}
	return err
}

// await waits for ssh to end, and ends it if the host takes too long to answer or to stop.
func (h *remoteHost) await(cmd *exec.Cmd, host string, timeout time.Duration) (err error) {
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	answered, warning := h.answered, time.After(config.WarnAfter(timeout))
	var expired <-chan time.Time
	if timeout > 0 {
		expired = time.After(timeout)
	}
	for err == nil {
		select {
		case err := <-ended:
			return err
		case <-answered:
			answered, warning, expired = nil, nil, nil
		case <-warning:
			h.events <- event{Rank: noRank, Stderr: true, Lines: fmt.Appendf(nil, "hiercoll: still waiting for host %s\n", host)}
		case <-expired:
			err = fmt.Errorf("no answer within %v", timeout)
		case <-h.abandoned.Done():
			err = errors.New("it did not stop")
		}
	}
	sys.SignalGroup(cmd.Process.Pid, syscall.SIGKILL)
	<-ended
	return err
}

func (h *remoteHost) send(input io.Writer) {
	for encoder := gob.NewEncoder(input); ; {
		select {
		case c := <-h.commands:
			_ = encoder.Encode(c) // if the agent is gone, ssh ends and says so
		case <-h.abandoned.Done():
			return
		}
	}
}

// receive takes ssh's output.
func (h *remoteHost) receive(lines []byte, stderr bool) {
	if stderr {
		h.events <- event{Rank: noRank, Lines: lines, Stderr: true}
		return
	}
	for line := range bytes.Lines(lines) {
		h.partial = append(h.partial, line...)
		if !bytes.HasSuffix(line, []byte("\n")) {
			continue
		}
		e := parseEvent(h.partial, h.index)
		h.partial = nil
		if e.Done {
			h.finished = true
			continue
		}
		if e.Port != 0 && len(h.answered) == 0 {
			h.answered <- struct{}{}
		}
		h.events <- e
	}
}

func parseEvent(line []byte, host int) event {
	e := event{host: host}
	_, text, marked := bytes.Cut(line, []byte(eventMark))
	err := json.Unmarshal(text, &e)
	if !marked || err != nil {
		return event{Rank: noRank, Lines: line, Stderr: true}
	}
	return e
}

func (h *remoteHost) obey(c command) {
	select {
	case h.commands <- c:
	default: // the host has stopped reading commands
	}
	if c.Signal == syscall.SIGKILL {
		time.AfterFunc(lingerTime, h.abandon)
	}
}

func shellQuote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

// addressOf is the address by which the other hosts reach one. A name may be an alias that only this
// machine's ssh knows, and this machine's own name may be unknown to them.
func (j *Job) addressOf(index int, greetings []event) string {
	nameOf := func(index int) string {
		return cmp.Or(greetings[index].IP, j.Hosts[index][strings.LastIndex(j.Hosts[index], "@")+1:])
	}
	name := nameOf(index)
	if own, _ := os.Hostname(); name != "localhost" && name != own && !net.ParseIP(name).IsLoopback() {
		return name
	}
	for other := range j.Hosts {
		if ip := rendezvous.RouteTo(context.Background(), nameOf(other)); other != index && ip.IsValid() && !ip.IsLoopback() {
			return ip.String()
		}
	}
	own, _ := os.Hostname() // without one, the ranks say what to set
	return own
}
