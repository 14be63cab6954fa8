package run

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/roster"
)

const (
	// reportTime is how long ranks have to say what they saw, once one has failed.
	reportTime = 2 * time.Second
	// DefaultGrace is how long they have to obey a signal.
	DefaultGrace = 2 * time.Second

	statusNotFound = 127
	statusSignal   = 128
)

// noRank is the Rank of an event that is about a whole host.
const noRank = -1

// An event is a report from one host to the launcher: output, an exit, or the host's own state.
type event struct {
	Rank   int
	Lines  []byte    `json:",omitempty"`
	Stderr bool      `json:",omitempty"`
	Exit   *exitInfo `json:",omitempty"`
	// An agent's first event has two free ports on its host (or noPort), and the address at which ssh reached it, if known.
	Port     int    `json:",omitempty"`
	JoinPort int    `json:",omitempty"`
	IP       string `json:",omitempty"`
	// IsStopped says that the rank is suspended.
	IsStopped bool `json:",omitempty"`
	// WantsInput says that rank 0 has taken all the input that it was sent.
	WantsInput bool `json:",omitempty"`
	// InputRead is how many bytes of that it has read.
	InputRead *int64 `json:",omitempty"`
	// State is what the rank has said of itself.
	State *roster.State `json:",omitempty"`
	// Store is what a rank has sent to the store for PyTorch.
	Store *storePiece `json:",omitempty"`
	// Done marks a host's last event.
	Done bool `json:",omitempty"`

	host int
}

// An exitInfo says how a rank, or the connection to a host, ended.
type exitInfo struct {
	Status int
	Signal bool
	Text   string

	isHostLost bool
}

// A command is an order from the launcher to one host. With nothing else, it is a signal for all its ranks.
type command struct {
	Start   *hostSpec
	Replace *replacement
	Death   *death
	Ends    *roster.Ends
	Input   *input
	Store   *storePiece
	Signal  syscall.Signal
}

// A hostRunner runs the ranks of one host. It never blocks.
type hostRunner interface{ obey(command) }

// An attempt is one run of a job.
type attempt struct {
	*Job
	restarts     int
	cleaner      *cleaner
	signals      <-chan os.Signal
	events       chan event
	runners      []hostRunner
	stopRelaying func()
	store        store
	census

	failures   []exitInfo // of ranks that were not told to stop
	lostOutput bool
	interrupt  syscall.Signal
	sent       syscall.Signal
	next       <-chan time.Time
	input      <-chan input // nil unless rank 0 is under an agent, and wants more
}

func (a *attempt) run(program program) (status int) {
	if len(a.Hosts) == 0 {
		a.runners = []hostRunner{&localHost{events: a.events, cleaner: a.cleaner, stdin: a.Stdin}}
		a.start(program, localAddress(), []string{localAddress()})
	}
	for index := range a.Hosts {
		a.runners = append(a.runners, dial(a, index))
	}
	greetings := make([]event, len(a.runners))
	for running, ready := len(a.runners), 0; running > 0; {
		select {
		case e := <-a.events:
			switch {
			case e.Done:
				running--
				a.hostEnded(e.host)
			case e.Exit != nil:
				a.ended(e)
			case e.Store != nil:
				a.serveStore(e.host, *e.Store)
			case e.IsStopped:
				a.noteStopped(e.Rank)
			case e.State != nil:
				a.noteState(e.Rank, *e.State)
			case e.InputRead != nil:
				if a.stdinRelay.noteRead(*e.InputRead); e.WantsInput {
					a.input = a.stdinRelay.next(a.Stdin)
				}
			case e.Port == 0:
				a.print(e)
			default:
				greetings[e.host] = e
				ready++
				if ready == len(a.runners) && a.next == nil {
					a.startRemote(program, greetings)
				}
			}
		case in := <-a.input:
			a.input = nil
			a.stdinRelay.noteSent(in)
			a.runners[a.hostOf(0)].obey(command{Input: &in})
		case received := <-a.signals:
			a.interrupt = cmp.Or(a.interrupt, received.(syscall.Signal))
			a.stop(received.(syscall.Signal))
		case <-a.next:
			a.stop(syscall.SIGTERM)
		}
	}
	if a.stopRelaying != nil {
		a.stopRelaying()
	}
	return a.status()
}

func localAddress() string { return "@hiercoll-" + rand.Text() }

func (a *attempt) startRemote(program program, greetings []event) {
	addr, joins := localAddress(), []string{localAddress()}
	if len(a.Hosts) > 1 {
		joins = nil
		for index, e := range greetings {
			host := a.addressOf(index, greetings)
			if joins = append(joins, net.JoinHostPort(host, strconv.Itoa(e.JoinPort))); index == 0 {
				addr = net.JoinHostPort(host, strconv.Itoa(e.Port))
			}
		}
	}
	a.start(program, cmp.Or(a.Addr, addr), joins)
}

func (a *attempt) start(program program, addr string, joins []string) {
	a.census = census{slots: make([]slot, len(a.NodeOf)), joins: joins}
	for index, spec := range a.hostSpecs(program, addr) {
		if a.MaxReplacements > 0 {
			spec.Join = joins[index]
		}
		spec.Restarts = a.restarts
		a.runners[index].obey(command{Start: &spec})
	}
	a.stopRelaying = a.relaySignals()
}

func (a *attempt) print(e event) {
	out, text := a.Stdout, e.Lines
	if e.Stderr {
		out = a.Stderr
	}
	if a.Tag && e.Rank != noRank {
		text = nil
		for line := range bytes.Lines(e.Lines) {
			text = fmt.Appendf(text, "[%d] %s", e.Rank, line)
		}
	}
	_, err := out.Write(text)
	switch {
	case err == nil, a.interrupt != 0:
	case errors.Is(err, syscall.EPIPE):
		a.interrupt = syscall.SIGPIPE
		a.stop(syscall.SIGTERM)
	case !a.lostOutput: // the work may be worth more than its log, so it goes on
		a.lostOutput = true
		a.say("output is being lost: %v", err)
	}
}

func (a *attempt) ended(e event) {
	defer a.review()
	failure := *e.Exit
	if e.Rank != noRank {
		failure.Text = fmt.Sprintf("rank %d %s", e.Rank, failure.Text)
	}
	if a.sent != 0 || a.goesOnAfter(e.Rank, failure) || failure.Status == 0 {
		return
	}
	a.failures = append(a.failures, failure)
	if e.Rank == noRank {
		a.stop(syscall.SIGTERM)
	} else if a.next == nil {
		a.next = time.After(reportTime)
	}
}

// stop sends a signal to all ranks: the one given the first time, and SIGKILL after that.
func (a *attempt) stop(signal syscall.Signal) {
	if a.sent != 0 {
		signal = syscall.SIGKILL
	}
	a.sent, a.next = signal, time.After(a.Grace)
	a.signalAll(signal)
}

func (a *attempt) signalAll(signal syscall.Signal) {
	for _, runner := range a.runners {
		runner.obey(command{Signal: signal})
	}
}

// status is that of the rank that failed first. The ranks that then report its
// failure can end sooner than it does, so a signal or an unusual status comes first.
// That is a guess, so the first to end is named too.
func (a *attempt) status() int {
	if a.interrupt != 0 {
		return statusSignal + int(a.interrupt)
	}
	if len(a.failures) == 0 || a.hasFinished(a.MinRanks) {
		return 0
	}
	ordinary := func(e exitInfo) int {
		switch {
		case e.Signal:
			return 0
		case e.Status != 1:
			return 1
		}
		return 2
	}
	first := slices.MinFunc(a.failures, func(x, y exitInfo) int { return ordinary(x) - ordinary(y) })
	if earliest := a.failures[0]; earliest.Status != first.Status {
		first.Text += "; before that, " + earliest.Text
	}
	a.say("%s", first.Text)
	return first.Status
}
