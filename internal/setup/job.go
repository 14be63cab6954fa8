package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/control/roster"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// MaxRepeats is how many times a failed set-up is retried when no rank is known to have ended.
const MaxRepeats = 2

// A Job is what the communicators of one Init share.
type Job struct {
	*rendezvous.World
	Listener *rendezvous.Listener // where new ranks wait for Grow
	Roster   *roster.Member
	Trace    *trace.File // nil unless calls are recorded
	// NextID is the lowest ID that Grow may give to a new rank.
	NextID int

	labels     *phrase.Labels
	providers  []transport.Provider
	skipsProbe bool
	underQuota bool // a CPU quota limits this process
}

// Join runs the rendezvous, and then calls start to make the world from its blueprint. If start fails, start must close the Job.
func Join(ctx context.Context, options *config.Options, start func(Blueprint) error) error {
	environ := os.Environ()
	if options.Store != nil { // it is one group of a job, and new ranks join the whole
		environ = slices.DeleteFunc(environ, func(variable string) bool { return strings.HasPrefix(variable, config.Join+"=") })
	}
	settings, unfit := config.Load(options.Given, environ)
	if settings.Net == config.NetMPI && !options.IsInMPI {
		unfit = errors.Join(unfit, fmt.Errorf("%s=%s works only in an MPI program that preloads hiercoll; unset it", config.Net, config.NetMPI))
	}
	log := newLogger(options.Logger, settings.Log, options.Labels)
	for _, warning := range settings.Warnings {
		log.Warn(warning)
	}
	for tries := 1; ; tries++ {
		world, err := rendezvous.Join(ctx, settings, options, errors.Join(options.Err, unfit), log)
		if err != nil {
			return fault.From(err, fault.NoRank)
		}
		j := &Job{
			World: world, NextID: slices.Max(world.Members) + 1, labels: options.Labels, skipsProbe: options.SkipsProbe,
			providers: transport.Providers(&world.Config.Values), underQuota: host.CPUQuota() > 0,
		}
		err = start(Blueprint{
			Job: j, Group: j.Plane.World(), IDs: j.Members, Members: control.Members(j.Plane.Peers(j.Members)),
			Settings: world.Current, UserLog: options.Logger, IsWorld: true,
		})
		// If the Grow that admitted this rank failed because another rank ended, the job goes on, so this rank tries to join again.
		// An unreachable rank may instead be alive, and then every try would fail, so those tries are limited.
		if f, _ := errors.AsType[*fault.Fault](err); !settings.IsNew || f == nil || !f.IsEnd() || f.Kind == fault.Lost && tries > MaxRepeats {
			return err
		}
	}
}

// JoinRoster reports this rank to `hiercoll run`, if that started it.
func (j *Job) JoinRoster(ctx context.Context) {
	if j.Config.Given[config.Rank].Source == config.FromEnvironment && len(j.Members) > 1 { // skip a job whose ranks the program numbered itself
		j.Roster = roster.Join(ctx, j.ID, j.Rank, func(ids []int) { j.Plane.NoteEnd(agreement.Ended, ids...) })
	}
}

// Open starts the trace and the listener. It runs in the world's step.Await, so that a failure reaches all ranks.
func (j *Job) Open(ctx context.Context, world *Path) (err error) {
	if path := world.Settings.TracePath; path != "" {
		owner := trace.Owner{Job: j.ID, IsRestart: j.IsRestart, ID: j.Rank, Process: j.Plane.Describe(j.Rank), Labels: j.labels, Log: world.Log}
		if j.Trace, err = trace.Open(ctx, path, owner); err != nil {
			return fault.New(fault.Invalid, world.Rank, "%s: %w", config.Trace, err)
		}
	}
	if j.Listener, err = j.Listen(world.Log); err != nil {
		return fault.New(fault.Invalid, world.Rank, "%w", err)
	}
	return nil
}

// Close ends the job on this rank, once its communicators are closed. It waits up to timeout for the trace to be written.
func (j *Job) Close(timeout time.Duration) error {
	j.Listener.Close()
	j.Plane.Close()
	j.Roster.Close()
	return j.Trace.Close(timeout)
}
