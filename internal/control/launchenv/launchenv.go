// Package launchenv finds out which launcher started this process, and so its
// rank, the job's size, and how to find rank 0.
package launchenv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// A Launch is how this rank was started.
type Launch struct {
	Launcher   string
	Rank, Size int
	// Rank 0 listens at Addr. If Addr is empty, rank 0 publishes its address through Store.
	Addr string
	// Elsewhere are other addresses to try for rank 0, if the launcher does not say which node or port it is on.
	Elsewhere []string
	// RootPorts, if not nil, are the ports of those addresses. Rank 0 takes the first that is free.
	RootPorts []uint16
	Store     config.Store
	// Job tells this job from others that use the same address. It is not secret.
	Job string
	// IsRestart says that the launcher has run this job before.
	IsRestart bool
	// HostsAreUp says that all hosts were up before any rank started, so a host name that does not resolve is not worth waiting for.
	HostsAreUp bool
	// Near is the host that the user has named for the rendezvous. Interface is the environment variable that may name the network to use.
	Near, Interface string
	Warnings        []string
}

// An environment looks up variables, and keeps the first error in reading them.
type environment struct {
	values map[string]string
	err    error
}

func (e *environment) get(name string) string { return e.values[name] }

func (e *environment) has(names ...string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return e.get(name) == "" })
}

func (e *environment) number(name string) int {
	n, err := strconv.Atoi(strings.TrimSpace(e.get(name)))
	if (err != nil || n < 0) && e.err == nil {
		e.err = fmt.Errorf("%s=%.64q is not a whole number: unset it, or set %s and %s", name, e.get(name), config.Rank, config.Size)
	}
	return n
}

// A Process holds the environments that Detect reads.
type Process struct {
	Environ []string
	// Ancestors is sys.Ancestors.
	Ancestors func(visit func(environ []string) bool)
}

// Self is this process.
func Self() Process { return Process{os.Environ(), sys.Ancestors} }

func environmentOf(environ []string) *environment {
	values := map[string]string{}
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		values[name] = value
	}
	return &environment{values: values}
}

// Detect reads the launch from the settings and the environment, unless the program brings a store of its own.
func Detect(ctx context.Context, settings *config.Config, store config.Store, process Process) (l Launch, err error) {
	e := environmentOf(process.Environ)
	if store != nil {
		l = Launch{Launcher: "its host program", Rank: settings.Rank, Size: settings.Size, Store: store}
		l.takeTorchsNetwork(e)
		if host, _, err := net.SplitHostPort(settings.Addr); err == nil && e.has(config.Restarts) { // `hiercoll run` has its store on loopback
			l.Near = host
		}
	} else if l, err = detect(ctx, settings, e, process); err != nil {
		return l, err
	} else if settings.Addr != "" {
		l.Addr, l.Elsewhere = settings.Addr, nil
	}
	isCounted := func(name string) bool { return e.has(name) && e.get(name) != "0" }
	l.IsRestart = settings.Restarts > 0 || isCounted("TORCHELASTIC_RESTART_COUNT") || isCounted("SLURM_RESTART_COUNT")
	if err := l.check(&settings.Values); err != nil {
		return l, err
	}
	if p, ok := l.Store.(*pmi); ok && (l.Addr != "" || l.Size == 1) {
		return l, p.forgo(ctx)
	}
	return l, nil
}

func detect(ctx context.Context, settings *config.Config, e *environment, process Process) (l Launch, err error) {
	if settings.Rank != config.Auto && settings.Given[config.Rank].Source != config.FromEnvironment {
		return byHand(ctx, settings, e), nil
	}
	chosen, err := innermost(e, process)
	switch {
	case err != nil:
		return l, err
	case chosen != nil && chosen.rank != config.Rank && settings.Rank != config.Auto:
		return l, fmt.Errorf("%s started this process, but it has inherited %s=%d from an outer job, whose other settings it would take too: "+
			"unset that, %s and %s before the inner launcher", chosen.name, config.Rank, settings.Rank, config.Size, config.Addr)
	case chosen != nil:
		l = chosen.read(ctx, settings, e)
	case e.has("JOB_COMPLETION_INDEX") && (settings.Size != config.Auto || settings.Addr != ""):
		l = Launch{Launcher: "Kubernetes", Rank: e.number("JOB_COMPLETION_INDEX"), Size: settings.Size}
	case settings.Size > 1 || settings.Size == config.Auto && settings.Addr != "":
		return l, fmt.Errorf("%s or %s is set but %s is not, and no launcher gives a rank: set all three, or none for a single rank",
			config.Size, config.Addr, config.Rank)
	case settings.Size == 1:
		l.Size = 1
	default:
		l.Size, l.Warnings = 1, strayRanks(e)
	}
	return l, e.err
}

// Present reports whether this process was started as a rank.
func Present(environ []string) bool {
	e := environmentOf(environ)
	return e.has(config.Size) || len(present(e)) > 0
}

func (l Launch) check(settings *config.Values) error {
	switch {
	case l.Size == config.Auto:
		return fmt.Errorf("%s gives a rank but %s is not set: set it to the number of ranks, and %s to rank 0's host and a free port", l.Launcher, config.Size, config.Addr)
	case settings.Size != config.Auto && settings.Size != l.Size:
		return fmt.Errorf("%s=%d but %s started %d ranks: unset it", config.Size, settings.Size, l.Launcher, l.Size)
	case l.Size > config.MaxRanks:
		return fmt.Errorf("%s started %d ranks: the limit is %d", l.Launcher, l.Size, config.MaxRanks)
	case l.Rank < 0 || l.Rank >= l.Size:
		return fmt.Errorf("%s gives rank %d in a job of %d: ranks count from 0 to the size less one", l.Launcher, l.Rank, l.Size)
	case l.Size == 1 || l.Addr != "" || l.Store != nil:
		return nil
	case l.Launcher == "mpirun":
		return errors.New("mpirun does not tell ranks on several nodes where rank 0 is: " +
			"add `-x HIER_ADDR=HOST:PORT` with rank 0's host and a free port")
	}
	return fmt.Errorf("%s is not set: set it on every rank to rank 0's host and a free port, as in node0:29400", config.Addr)
}
