package run

import (
	"encoding/gob"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Agent runs one host's share of a job: see AgentCommand.
func Agent(in io.Reader, out io.Writer, portsFlag string) error {
	report := func(e event) {
		text, _ := json.Marshal(e)                         // plain data cannot fail
		_, _ = fmt.Fprintf(out, "%s%s\n", eventMark, text) // if the launcher is gone, the input ends too
	}
	cleaner, err := startCleaner()
	if err != nil {
		return err
	}
	if err := runShare(in, report, cleaner, portsFlag); err != nil {
		host, _ := os.Hostname() // it is only shown
		report(event{Rank: noRank, Exit: &exitInfo{Status: 1, Text: fmt.Sprintf("on %s: %v", host, err)}})
	}
	cleaner.finish()
	report(event{Done: true})
	return nil
}

func runShare(in io.Reader, report func(event), cleaner *cleaner, portsFlag string) error {
	signals := make(chan os.Signal, 1)
	notifyStop(signals)
	greeting, release, err := pickPorts(portsFlag)
	defer release()
	if err != nil {
		return err
	}
	report(greeting)

	commands := readCommands(in)
	var first command
	select {
	case first = <-commands:
	case received := <-signals:
		return fmt.Errorf("the agent was ended by a signal (%v)", received)
	}
	if first.Start == nil {
		return nil
	}
	for _, s := range first.Start.Ignored {
		signal.Ignore(s)
	}
	if err := first.Start.prepare(cleaner); err != nil {
		return err
	}
	events := make(chan event)
	ranks := &localHost{events: events, cleaner: cleaner}
	var pipe *inputPipe
	if slices.Contains(first.Start.Ranks, 0) {
		if pipe, err = newInputPipe(events); err != nil {
			return err
		}
		ranks.stdin = pipe.stdin
		defer func() { report(event{InputRead: pipe.close()}) }()
	}
	ranks.obey(first)
	for {
		select {
		case e := <-events:
			if e.Done {
				return nil
			}
			report(e)
		case c := <-commands:
			if c.Input != nil {
				pipe.pieces <- *c.Input
			} else {
				ranks.obey(c)
			}
		case received := <-signals: // the host may be shutting down
			ranks.signal(received.(syscall.Signal))
			time.AfterFunc(first.Start.Grace, func() { ranks.signal(syscall.SIGKILL) })
		}
	}
}

func readCommands(in io.Reader) <-chan command {
	commands := make(chan command)
	go func() {
		for decoder := gob.NewDecoder(in); ; {
			var c command
			if decoder.Decode(&c) != nil {
				commands <- command{Signal: syscall.SIGKILL}
				return
			}
			commands <- c
		}
	}()
	return commands
}

// loginIP is the address at which ssh reached this host, if other hosts can use it too.
func loginIP() string {
	fields := strings.Fields(os.Getenv("SSH_CONNECTION")) // the client's address and port, then the server's
	if len(fields) != 4 || !net.ParseIP(fields[2]).IsGlobalUnicast() {
		return ""
	}
	probe, err := net.ListenPacket("udp", net.JoinHostPort(fields[2], "0")) // not TCP, which must keep to HIER_PORTS
	if err != nil {
		return "" // the variable was inherited from another host
	}
	_ = probe.Close()
	return fields[2]
}

// prepare changes to the job's folder, and writes out the program if its binary was sent along.
func (spec *hostSpec) prepare(cleaner *cleaner) error {
	if err := os.Chdir(spec.Dir); spec.Dir != "" && err != nil {
		return fmt.Errorf("%w; start the job from a folder that every host has", err)
	}
	if spec.Binary == nil {
		return nil
	}
	dir, err := cleaner.tempDir()
	if err != nil {
		return err
	}
	spec.Program = filepath.Join(dir, filepath.Base(spec.Program))
	return os.WriteFile(spec.Program, spec.Binary, 0o700)
}
