package config

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// Options is what a program passes to Init, Dup, Shrink or Grow.
type Options struct {
	Given  Given
	Logger *zap.Logger
	// Err holds the errors of options that name no known setting or collective.
	Err error

	// The rest is for hiercoll's own tools and tests.

	// Places stands in for where each rank runs.
	Places []host.Place
	// Store, with the rank and size in Given, stands in for a launcher.
	Store Store
	// Labels, if not nil, are what the log and the trace call the job and its ranks.
	Labels *phrase.Labels
	// SkipsProbe leaves the link unmeasured, for a job that must start even if long packets are lost.
	SkipsProbe bool
	// OnGPU says that the calls of a Dup, or those to predict, are on GPU memory.
	OnGPU bool
	// IsInMPI says that the process is an MPI program, which can lend its network.
	IsInMPI bool
	// Excluded are the ranks that take no part in a Shrink, so that the others need not wait for them.
	Excluded []int
}

// Collect applies a program's options, of which any may be nil.
func Collect[Option ~func(*Options)](opts []Option) *Options {
	options := &Options{Given: Given{}}
	for _, opt := range opts {
		if opt != nil {
			opt(options)
		}
	}
	return options
}

// A Store is a launcher's own way to pass a value from rank 0 to the others.
type Store interface {
	// Share publishes value if this is rank 0, and returns rank 0's value.
	Share(ctx context.Context, value string) (string, error)
	// Shared is what an earlier Share returned, if the store can be used only once.
	Shared() string
}

// Set returns the option that gives a setting a value.
func Set(name, text string) func(*Options) {
	return func(o *Options) {
		if s := Find(strings.ToUpper(strings.TrimSpace(name))); s == nil {
			o.Err = errors.Join(o.Err, fmt.Errorf("%.64q is not a setting; did you mean %s?", name, nearest(name)))
		} else if clean(text) != "" {
			o.Given[s.Name] = Entry{text, "option"}
		}
	}
}

// SetAlgorithm returns the option that forces the algorithm of a collective.
func SetAlgorithm(collective, choice string) func(*Options) {
	kind, err := call.ParseKind(collective)
	if err == nil && !kind.Is(call.Pipelined) {
		err = fmt.Errorf("no setting forces the algorithm of %v: use one of %s", kind, strings.Join(call.Names(call.Pipelined), ", "))
	}
	if err != nil {
		return func(o *Options) { o.Err = errors.Join(o.Err, err) }
	}
	return Set(AlgorithmSettings[kind], choice)
}
