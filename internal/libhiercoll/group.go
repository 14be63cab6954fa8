//go:build linux && cgo

// Command libhiercoll is the shared library under the Python package and under the layer over MPI,
// in the folder mpi. Its functions are private to those two, which check their arguments.
package main

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/gpucomm"
)

func main() {}

// A group is one of PyTorch's process groups, or one of MPI's communicators.
type group struct {
	store  relayStore
	labels *fault.Labels
	cancel context.CancelFunc
	joined chan struct{}
	comm   *comm.Comm // valid once joined is closed; nil if Init failed
	// shrunk has taken comm's place, but has lost more ranks than the program had excluded. It is kept for the next try.
	shrunk atomic.Pointer[comm.Comm]
	gpu    atomic.Pointer[gpucomm.Comm] // nil until the first collective on CUDA tensors

	// failure is the first error. It has broken the communicator, so all later ones repeat it.
	failure atomic.Pointer[error]
	// calling is held for a collective. A lock in Python would still be held when a signal handler makes a call.
	calling sync.Mutex
	calls   int64
	// current numbers the collective in progress, from 1. Between two it is 0.
	current atomic.Int64

	isMPI    bool
	watching sync.WaitGroup // see watchCalls
}

// groups holds the open groups by number. Unlike a cgo.Handle, a number stays safe to use after its group is closed.
var (
	groups    sync.Map
	shortcuts [64]atomic.Pointer[group] // by number, modulo its length; a look in the map costs a small call 3%
	lastGroup atomic.Int64
	closed    = &group{joined: make(chan struct{})}
)

func init() {
	closed.note(errors.New("hier: the process group has been destroyed"))
	close(closed.joined)
}

func find(number int64) *group {
	if g := shortcuts[uint64(number)%uint64(len(shortcuts))].Load(); g != nil && int64(g.labels.Number) == number {
		return g
	} else if g, open := groups.Load(number); open {
		return g.(*group)
	}
	return closed
}

// refreshSettings brings Go's copy of the environment, which dates from the
// start of the process, up to date with what the program has done to it since.
func refreshSettings(environ []string) {
	stale := os.Environ()
	for _, variable := range slices.Concat(stale, environ) {
		switch name, value, _ := strings.Cut(variable, "="); {
		case !strings.HasPrefix(name, "HIER_") && name != "MASTER_ADDR" && name != "GLOO_SOCKET_IFNAME":
		case !slices.Contains(environ, variable):
			_ = os.Unsetenv(name) // the name is valid; a new value follows, if there is one
		case !slices.Contains(stale, variable):
			_ = os.Setenv(name, value)
		}
	}
}

// open starts Init, which runs while Python passes rank 0's address through PyTorch's store.
func open(rank int, labels fault.Labels, timeout string) (number int64) {
	return start(rank, labels, func(ctx context.Context, g *group) (*comm.Comm, error) {
		return g.init(ctx, rank, config.Set(config.Timeout, timeout))
	})
}

func (g *group) init(ctx context.Context, rank int, options ...func(*config.Options)) (*comm.Comm, error) {
	return comm.Init(ctx, config.Collect(append(options,
		func(o *config.Options) { o.Store, o.Labels = &g.store, g.labels },
		config.Set(config.Rank, strconv.Itoa(rank)), config.Set(config.Size, strconv.Itoa(len(g.labels.Ranks))),
	)))
}

// start makes a group, whose communicator join makes in the background.
func start(rank int, labels fault.Labels, join func(context.Context, *group) (*comm.Comm, error)) (number int64) {
	ctx, cancel := context.WithCancel(context.Background())
	number = lastGroup.Add(1)
	labels.Number = int(number)
	g := &group{labels: &labels, store: relayStore{publishes: rank == 0, isSet: make(chan struct{})}, cancel: cancel, joined: make(chan struct{})}
	go func() {
		defer close(g.joined)
		var err error
		g.comm, err = join(ctx, g)
		g.note(err)
	}()
	groups.Store(number, g)
	shortcuts[number%int64(len(shortcuts))].CompareAndSwap(nil, g)
	return number
}

func closeGroup(number int64) {
	if value, open := groups.LoadAndDelete(number); open {
		g := value.(*group)
		shortcuts[number%int64(len(shortcuts))].CompareAndSwap(g, nil)
		g.cancel()
		<-g.joined
		g.watching.Wait()
		_ = g.gpu.Load().Close()               // at worst its memory stays allocated
		if err := g.comm.Close(); err != nil { // it may come at exit, where no caller is left to tell
			g.comm.Log().Error(err.Error())
		}
		_ = g.shrunk.Load().Close()
	}
}

func (g *group) begin(timeout time.Duration) {
	g.calling.Lock()
	if g.comm != nil {
		g.comm.SetCallTimeout(timeout)
	}
	g.calls++
	g.current.Store(g.calls)
}

func (g *group) end() {
	g.current.Store(0)
	g.calling.Unlock()
}

func (g *group) note(err error) (ok bool) {
	if err != nil {
		first := err // so that only a failure allocates
		g.failure.CompareAndSwap(nil, &first)
	}
	return err == nil
}

// failureText is the group's error for people, who know its ranks by their global numbers. It is empty if there is none.
func (g *group) failureText() string {
	err := g.failure.Load()
	switch {
	case err == nil:
		return ""
	case g.labels == nil || errors.As(*err, new(labelledError)):
		return (*err).Error()
	}
	return g.label(*err).Error()
}

// A labelledError has the ranks' global numbers already.
type labelledError struct{ error }

func (g *group) label(err error) error {
	where := " [process group " + g.labels.Group + "; ranks are global]"
	if g.isMPI {
		where = " [in " + g.labels.Group + "; ranks are those of " + mpiWorld + "]"
		if g.labels.Group == mpiWorld {
			where = ""
		}
	}
	return labelledError{errors.New(g.labels.Text(err.Error()) + where)}
}

// A relayStore is the config.Store through which Go and its caller hand each other rank 0's address and secret.
type relayStore struct {
	publishes bool
	value     atomic.Value
	isSet     chan struct{}
}

func (s *relayStore) set(value string) {
	if s.value.Swap(value) == nil {
		close(s.isSet)
	}
}

func (s *relayStore) get() string {
	value, _ := s.value.Load().(string)
	return value
}

func (s *relayStore) Shared() string { return "" }

func (s *relayStore) Share(ctx context.Context, value string) (string, error) {
	if s.publishes {
		s.set(value)
	}
	select {
	case <-s.isSet:
		return s.get(), nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}
