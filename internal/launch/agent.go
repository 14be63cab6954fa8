package launch

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
)

// Agent runs one host's share of a job: see AgentCommand.
func Agent(in io.Reader, out io.Writer) error {
	report := func(e event) {
		text, _ := json.Marshal(e)                         // plain data cannot fail
		_, _ = fmt.Fprintf(out, "%s%s\n", eventMark, text) // if the launcher is gone, the input ends too
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	port, err := freePort()
	if err != nil {
		return err
	}
	report(event{Port: port})

	commands := make(chan command)
	go func() {
		for decoder := json.NewDecoder(in); ; {
			var c command
			if decoder.Decode(&c) != nil {
				commands <- command{Signal: syscall.SIGKILL}
				return
			}
			commands <- c
		}
	}()
	first := <-commands
	if first.Start == nil {
		return nil
	}
	p, err := first.Start.settle()
	defer p.remove()
	if err != nil {
		report(event{Rank: noRank, Exit: &ending{Status: 1, Text: err.Error()}})
		return nil
	}

	events := make(chan event)
	ranks := &localSite{events: events}
	for ranks.start(*first.Start); ; {
		select {
		case e := <-events:
			if e.Done {
				return nil
			}
			report(e)
		case c := <-commands:
			ranks.signal(c.Signal)
		case <-signals:
			ranks.signal(syscall.SIGKILL)
		}
	}
}

func freePort() (int, error) {
	listener, err := net.Listen("tcp", ":0")
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port, nil
}

// settle goes to the order's folder, and unpacks its program.
func (o *order) settle() (p program, err error) {
	if err := os.Chdir(o.Dir); o.Dir != "" && err != nil {
		host, _ := os.Hostname() // it is only shown
		return p, fmt.Errorf("on %s: %w; start the job from a folder that every host has", host, err)
	}
	if o.Binary == nil {
		return p, nil
	}
	if p.dir, err = os.MkdirTemp("", "hiercoll-"); err != nil {
		return p, err
	}
	o.Program = filepath.Join(p.dir, filepath.Base(o.Program))
	return p, os.WriteFile(o.Program, o.Binary, 0o700)
}
