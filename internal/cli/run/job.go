// Package run starts the ranks of a job, here or over ssh, and sees that they all end.
package run

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// The ways to bind ranks to cores.
const (
	BindAuto = "auto" // where each rank can have a CPU of its own
	BindCore = "core" // always; ranks share CPUs if they must
	BindNone = "none"
)

// A Job is what to start, and where.
type Job struct {
	Program string
	Args    []string
	Env     []string // NAME=value, on top of each host's environment
	Bind    string

	// NodeOf gives each rank's node. With Hosts, that is an index into them.
	// Without, all ranks run here, and several nodes are simulated.
	NodeOf []int
	Hosts  []string
	// SSH is the shell command that reaches a host, and Agent the path of hiercoll there.
	SSH   string
	Agent string
	// LoginTimeout is how long a host may take to answer. Zero is for ever.
	LoginTimeout time.Duration
	// SilenceLimit is how long ssh bears a host's silence after that. Zero is for ever.
	SilenceLimit time.Duration
	// Addr is where rank 0 listens, if the user chose that.
	Addr string

	// MinRanks is how many must live for the job to go on; zero is all. Up to MaxReplacements that fail are started anew, to join it.
	MinRanks, MaxReplacements int

	// Grace is the time from a signal that ends the job to SIGKILL.
	Grace time.Duration

	MaxRestarts    int
	Tag            bool // each line starts with its rank
	Stdin          *os.File
	Stdout, Stderr io.Writer

	stdinRelay inputRelay
}

// A hostSpec is what one host needs to start its share of a job.
type hostSpec struct {
	Program string
	Binary  []byte // the program itself, if it was built for this run
	Args    []string
	Env     []string
	Dir     string
	Bind    string
	NodeOf  []int // as in Job
	Ranks   []int
	Labels  []string // for each of Ranks, its simulated node, if any

	Ignored            []syscall.Signal // by the launcher; ssh does not pass that on
	Grace              time.Duration
	Size, Restarts     int
	Addr, Token, RunID string
	// IsElastic keeps the host open, for replacements, until it is sent a signal. Join is where its ranks take those in.
	IsElastic bool
	Join      string
}

// Run runs the job, and returns the status to exit with. An error says that it could not start.
func (j *Job) Run(ctx context.Context) (status int, err error) {
	if err := sys.Supported(); err != nil {
		return 1, err
	}
	signals, interrupts := make(chan os.Signal, 8), make(chan os.Signal, 1)
	for _, channel := range []chan os.Signal{signals, interrupts} {
		notifyStop(channel)
		defer signal.Stop(channel)
	}
	cleaner, err := startCleaner()
	if err != nil {
		return 1, err
	}
	defer cleaner.finish()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type outcome struct {
		status int
		err    error
	}
	ended := make(chan outcome, 1)
	go func() {
		status, err := j.attempts(ctx, cleaner, signals)
		ended <- outcome{status, err}
	}()
	select {
	case o := <-ended:
		return o.status, o.err
	case received := <-interrupts:
		cancel()
		select {
		case <-ended:
		case <-time.After(j.Grace + 4*lingerTime): // nobody reads the output; the cleaner ends the ranks
		}
		return statusSignal + int(received.(syscall.Signal)), nil
	}
}

func (j *Job) attempts(ctx context.Context, cleaner *cleaner, signals <-chan os.Signal) (status int, err error) {
	program, err := resolve(ctx, j.Program, len(j.Hosts) > 0, cleaner, j.Stderr)
	if err != nil {
		return statusNotFound, err
	}
	if j.Stdin, err = relayTerminal(j.Stdin); err != nil {
		return 1, err
	}
	for restarts := 0; ; restarts++ {
		a := &attempt{Job: j, restarts: restarts, cleaner: cleaner, signals: signals, store: newStore(), events: make(chan event)}
		j.stdinRelay.restart()
		status = a.run(program)
		switch {
		case status == 0 && a.lostOutput:
			return 1, nil
		case status == 0, a.interrupt != 0, restarts == j.MaxRestarts:
			return status, nil
		}
		j.say("restart %d of %d", restarts+1, j.MaxRestarts)
	}
}

func (j *Job) say(format string, args ...any) {
	_, _ = fmt.Fprintf(j.Stderr, "hiercoll: "+format+"\n", args...)
}

// hostSpecs divides the job among its hosts. The token is new, so no rank of an earlier attempt can join.
func (j *Job) hostSpecs(program program, addr string) []hostSpec {
	dir, _ := os.Getwd() // without it, remote ranks start at home
	common := hostSpec{
		Program: program.path, Binary: program.binary, Args: j.Args, Dir: dir, Bind: j.Bind, Env: j.Env,
		Ignored: ignoredSignals(), Grace: j.Grace, Size: len(j.NodeOf), Addr: addr, Token: rand.Text(), IsElastic: j.MinRanks > 0,
		NodeOf: j.NodeOf, RunID: rand.Text(),
	}
	specs := slices.Repeat([]hostSpec{common}, max(1, len(j.Hosts)))
	simulated := len(j.Hosts) == 0 && slices.Max(j.NodeOf) > 0
	// Node by node, so that the ranks of a simulated node get neighbouring cores.
	ranks := make([]int, len(j.NodeOf))
	for rank := range ranks {
		ranks[rank] = rank
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return j.NodeOf[a] - j.NodeOf[b] })
	for _, rank := range ranks {
		spec := &specs[min(j.NodeOf[rank], len(specs)-1)]
		spec.Ranks = append(spec.Ranks, rank)
		if simulated {
			spec.Labels = append(spec.Labels, "node"+strconv.Itoa(j.NodeOf[rank]))
		}
	}
	return specs
}
