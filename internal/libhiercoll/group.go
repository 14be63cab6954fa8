//go:build linux && cgo

// Command libhiercoll is the shared library under the Python package and under the layer over MPI,
// in the folder mpi. hiercoll.h declares and describes its functions.
package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys"
)

func main() {}

// A group is one of PyTorch's process groups, or one of MPI's communicators.
type group struct {
	store  relayStore
	labels *phrase.Labels
	cancel context.CancelFunc
	joined chan struct{}
	comm   *comm.Comm // valid once joined is closed; nil if Init failed
	// shrunk is the result of a Shrink that lost more ranks than the program had excluded. The next shrink starts from it.
	shrunk atomic.Pointer[comm.Comm]
	// joinLater is the Init of a new rank, which would hold up the others if it joined before it is ready to train.
	joinLater   joiner
	gpu         atomic.Pointer[gpucall.Comm] // nil until the first call on GPU memory
	attaching   sync.Mutex
	lastOnRoute sync.Map // the latest gpuMessage of each route that has one under way

	// failure is the first error. It has broken the communicator, so all later ones repeat it.
	failure atomic.Pointer[failure]
	// calling is held during a collective.
	calling sync.Mutex
	calls   uint64
	pace    pace
	// current is the number of the collective in progress, from 1, or 0 between collectives.
	current atomic.Uint64

	watching sync.WaitGroup // see watchCalls
}

// A failure is an error, and the world ranks of the group in which it arose.
type failure struct {
	err    error
	labels *phrase.Labels
}

// groups holds the open groups by number. Unlike a cgo.Handle, a number stays safe to use after its group is closed.
var (
	groups    sync.Map
	shortcuts [64]atomic.Pointer[group] // by number, modulo its length; a lookup in the map costs a small call 3%
	lastGroup atomic.Int64
	closed    = &group{joined: make(chan struct{}), labels: &phrase.Labels{}}
)

func init() {
	closed.note(fmt.Errorf("%w: the process group has been destroyed", fault.ErrClosed))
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

// openOptions are the fields of struct hier_options that do not go into phrase.Labels.
type openOptions struct {
	rank, size    int
	timeout       string
	isPatient     bool
	mayBeLaunched bool
	settingsFrom  *comm.Comm
	layer         *layer
}

// open starts Init, which runs while the caller passes rank 0's address to the other ranks.
func open(labels phrase.Labels, o openOptions) (number int64) {
	isLaunched := o.mayBeLaunched && isNumberedByLauncher(o.rank, o.size) && !hasJoinedLaunch.Swap(true)
	join := func(ctx context.Context, g *group) (*comm.Comm, error) {
		addProcessor()
		options := config.Collect([]func(*config.Options){config.Set(config.Timeout, o.timeout)})
		if options.Labels = g.labels; !isLaunched {
			config.Set(config.Rank, strconv.Itoa(o.rank))(options)
			config.Set(config.Size, strconv.Itoa(o.size))(options)
			options.Store = &g.store
		}
		if o.settingsFrom != nil {
			inherited := o.settingsFrom.Path().Settings.Given.JobWide()
			maps.Copy(inherited, options.Given)
			options.Given = inherited
		}
		options.IsInMPI = o.layer != nil
		c, err := comm.Init(ctx, options)
		if err != nil {
			return nil, err
		}
		if o.isPatient {
			waitAsMPIDoes(c)
		}
		if l := o.layer; l != nil {
			c.SetProgress(l.progress)
			c.Path().Group.ShowCalls(func() *call.Log { return new(l.log().Log) })
			g.watching.Go(func() { watchCalls(ctx, c, l) })
		}
		return c, nil
	}
	if !isLaunched || os.Getenv(config.Rank) != config.NewRank {
		return start(o.rank, labels, join)
	}
	return start(o.rank, labels, func(_ context.Context, g *group) (*comm.Comm, error) {
		g.joinLater = join
		return nil, errOutsider
	})
}

var errOutsider = fault.New(fault.Invalid, fault.NoRank, "this process replaces a lost rank, and joins the others only in a function "+
	"that has @hiercoll.elastic: make all collectives and groups inside that function")

// hasJoinedLaunch is set by the first world. The launcher counts on one Init for each process.
var hasJoinedLaunch atomic.Bool

func isNumberedByLauncher(rank, size int) bool {
	return os.Getenv(config.Size) == strconv.Itoa(size) && slices.Contains([]string{strconv.Itoa(rank), config.NewRank}, os.Getenv(config.Rank))
}

// A joiner makes a group's communicator.
type joiner func(context.Context, *group) (*comm.Comm, error)

// mpiHostTimeout is a little longer than Linux resends to a silent host, after which MPI over TCP ends a job.
const mpiHostTimeout = 16 * time.Minute

// waitAsMPIDoes waits for ever for a late rank, and not for a lost host, unless the user has set a timeout.
func waitAsMPIDoes(c *comm.Comm) {
	settings := c.Path().Settings
	if _, isGiven := settings.Given[config.Timeout]; isGiven {
		return
	}
	if c.Failures().SetTimeout(0); settings.HostTimeout == config.Auto {
		c.Failures().SetHostTimeout(mpiHostTimeout)
	}
}

// start registers a new group, and runs join in the background to make its communicator.
func start(rank int, labels phrase.Labels, join joiner) (number int64) {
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
		if err := g.comm.Close(); err != nil { // this may run at exit, when no caller can take an error
			g.comm.Path().Log.Error(g.labels.Sprintf("%v", err))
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
	sys.StoreRelease(&g.current, g.calls)
}

func (g *group) end() {
	sys.StoreRelease(&g.current, 0)
	g.pace.noteCall()
	g.calling.Unlock()
}

// refuse is the call of a rank that has rejected its arguments.
func (g *group) refuse() (ok bool) {
	return g.note(g.comm.Do(context.Background(), call.Refused, func() error { return step.Compare(g.comm.Steps(), call.Signature{Kind: call.Refused}) }))
}

func (g *group) note(err error) (ok bool) {
	if err != nil {
		g.failure.CompareAndSwap(nil, &failure{err, g.labels})
	}
	return err == nil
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
