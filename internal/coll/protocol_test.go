package coll

import (
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// A model is engines on heap memory, which the race detector sees, joined by a network in memory.
type model struct {
	settings *config.Values
	engines  []*Engine
	buffers  [][]byte // each rank's part of a shared region
	aborted  atomic.Bool
	name     string
}

const modelBytes = 8 << 10

var errAborted = errors.New("aborted")

func newModel(t *testing.T, spec string, grouped bool, given config.Given) *model {
	return newModelOn(t, spec, grouped, given, (*transporttest.Network).Transport)
}

func newModelOn(t *testing.T, spec string, grouped bool, given config.Given, transport func(*transporttest.Network, int) inter.Transport) *model {
	nodeOf, _ := plan.ParseSpec(spec)
	settings, err := config.Defaults().With(given)
	if err != nil {
		t.Fatal(err)
	}
	var members []plan.Member
	for rank, node := range nodeOf {
		if members = append(members, plan.Member{Node: node}); grouped {
			members[rank].Place = host.Place{NUMA: rank % 2, L3: rank % 2}
		}
	}
	m := &model{settings: &settings.Values, name: fmt.Sprint(spec, grouped, given)}
	layout, segments := plan.NewLayout(members, m.settings), map[int][]byte{}
	networks := make([]transporttest.Network, layout.Lanes)
	for rank, node := range nodeOf {
		if segments[node] == nil {
			segments[node] = PrivateSegment(layout, rank)
		}
		e := &Engine{comm: new(rounds), waiter: &wait.Waiter{Monitor: m, Goroutines: true}}
		e.Place(Inputs{Layout: layout, Settings: m.settings}, rank, segments[node], nil)
		var transports []inter.Transport
		for _, lane := range e.levels.lanes {
			transports = append(transports, transport(&networks[lane.index], rank))
		}
		_, isAsync := transport(new(transporttest.Network), rank).(inter.AsyncTransport)
		e.SetTransports(transports, isAsync)
		m.engines = append(m.engines, e)
	}
	return m
}

// rounds is a Communicator that only counts.
type rounds struct{ count uint64 }

func (*rounds) Arrived(uint64, time.Duration) {}

func (r *rounds) BeginRound(*call.Signature) (uint64, error) {
	r.count++
	return r.count, nil
}

func (*rounds) Transfer([]p2p.Op) error { return errors.New("the model has no messages") }

// share gives each rank a buffer that its peers can reach, as Alloc does.
func (m *model) share() (release func()) {
	region := make([]byte, modelBytes*len(m.engines))
	for part := range slices.Chunk(region, modelBytes) {
		m.buffers = append(m.buffers, part)
		shm.Register(1, region, part, nil)
	}
	return func() {
		for _, part := range m.buffers {
			_, _ = shm.Release(part)
		}
	}
}

func (m *model) Check() error {
	if m.aborted.Load() {
		return errAborted
	}
	return nil
}

func (m *model) Stalled(idle time.Duration, _ []int) error {
	if idle > time.Minute {
		return errors.New("it hangs")
	}
	return nil
}

func (m *model) abort() {
	m.aborted.Store(true)
	for _, e := range m.engines {
		e.waiter.Bell.Ring(wait.Anyone)
	}
}

// play makes a rank's calls, and reuses its buffer the moment that each returns.
func (m *model) play(rank int, calls []oracle.Case) error {
	e := m.engines[rank]
	for i, k := range calls {
		whole := make([]byte, k.Bytes(k.Size))
		if m.buffers != nil && (k.Seed%3 == 0 || k.Seed%3 == 1 && rank > 0) {
			whole = m.buffers[rank][:len(whole)]
		}
		dst, src := k.InPlace(rank, whole)
		if k.Kind == call.Allreduce && k.Seed%5 < 2 {
			dst = make([]byte, len(dst))
		}
		k.Filler(rank)(src)
		err := e.Run(k.Args(dst, src))
		if err == nil && k.Wrong(rank, dst) > 0 {
			err = fmt.Errorf("rank %d, call %d, %v: a wrong result passed for success", rank, i, k.Signature)
		}
		if clear(whole); err != nil {
			return err
		}
	}
	return nil
}

func randomModel(t *testing.T, random *rand.Rand) (*model, []oracle.Case) {
	spec := []string{"2", "2", "3", "4", "6", "7", "2x2", "3,1", "6,2", "1,2,3:cyclic"}[random.IntN(10)]
	m := newModel(t, spec, random.IntN(2) == 0, config.Given{
		config.Chunk: {Text: strconv.Itoa(256 << random.IntN(3))}, config.Small: {Text: []string{"0", "300", "5k"}[random.IntN(3)]},
	})
	calls := make([]oracle.Case, 8)
	for i := range calls {
		k := oracle.Case{Size: len(m.engines), Seed: random.Uint64()}
		k.Kind, k.Type = call.Kinds(call.Pipelined)[random.IntN(5)], kernel.Int32
		if k.Count = int64(random.IntN(modelBytes>>(4*random.IntN(3))) / 4 / k.Kind.Blocks(k.Size)); k.Kind.Rooted() {
			k.Root = int16(random.IntN(k.Size))
		}
		staged := call.Signature{Kind: call.Kinds(call.Blockwise)[random.IntN(3)], Type: k.Type, Count: int64(random.IntN(modelBytes / 4 / k.Size))}
		if staged.Kind.Rooted() {
			staged.Root = int16(random.IntN(k.Size))
		}
		if random.IntN(4) == 0 && m.engines[0].inputs.canStage(staged) {
			k.Signature = staged
		}
		calls[i] = k
	}
	return m, calls
}

// A turnTaker is a rank that runs only when the scheduler says. It stops at every
// look that fails or moves, and before every sleep.
type turnTaker struct {
	*model
	yield  func(asleep bool) bool
	asleep bool
	quit   bool
}

func (r *turnTaker) Check() error {
	if !r.yield(false) || r.quit {
		return errAborted
	}
	return r.model.Check()
}

func (r *turnTaker) Stalled(time.Duration, []int) error {
	if !r.yield(true) {
		return errAborted
	}
	return nil
}

// interleave runs the ranks in a random order, in which some may be far ahead of
// others. A sleeper runs again only once its bell has rung, so a lost wake-up is a
// deadlock. At the turn quitAt a rank gives up, and the others hear of it later.
func interleave(m *model, calls []oracle.Case, random *rand.Rand, quitAt int) error {
	size := len(m.engines)
	errs, ranks, steps := make([]error, size), make([]*turnTaker, size), make([]func() (bool, bool), size)
	for rank, e := range m.engines {
		ranks[rank] = &turnTaker{model: m}
		e.waiter.Monitor, e.waiter.Background = ranks[rank], true
		var stop func()
		steps[rank], stop = iter.Pull(func(yield func(bool) bool) {
			ranks[rank].yield = yield
			errs[rank] = m.play(rank, calls)
		})
		defer stop()
	}
	nextReady := func(first int) int {
		for i := range size {
			if rank := (first + i) % size; steps[rank] != nil && (!ranks[rank].asleep || m.engines[rank].waiter.Bell.Word.Load() == 0) {
				return rank
			}
		}
		return -1
	}
	for turn, running, delay := 0, size, 1+random.IntN(200); running > 0; turn++ {
		rank := nextReady(random.IntN(size))
		if turn-delay == quitAt || rank < 0 && turn > quitAt && !m.aborted.Load() {
			m.abort()
			continue
		} else if rank < 0 {
			return errors.Join(append(errs, errors.New("every rank sleeps"))...)
		}
		ranks[rank].quit = ranks[rank].quit || turn == quitAt
		for burst := 1 << random.IntN(6); burst > 0; burst-- {
			var alive bool
			if ranks[rank].asleep, alive = steps[rank](); !alive {
				steps[rank], running = nil, running-1
			}
			if !alive || ranks[rank].asleep {
				break
			}
		}
	}
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, errAborted) })...)
}

func TestForcedInterleavings(t *testing.T) {
	for seed := range uint64(600) {
		random := rand.New(rand.NewPCG(seed, 0))
		m, calls := randomModel(t, random)
		release := m.share()
		err := interleave(m, calls, random, random.IntN(25<<random.IntN(5)))
		if release(); err != nil {
			t.Fatalf("seed %d, %s: %v", seed, m.name, err)
		}
	}
}

func (m *model) playAll(calls []oracle.Case) error {
	var ranks sync.WaitGroup
	errs := make([]error, len(m.engines))
	for rank := range m.engines {
		ranks.Go(func() {
			if errs[rank] = m.play(rank, calls); errs[rank] != nil {
				m.abort()
			}
		})
	}
	ranks.Wait()
	return errors.Join(errs...)
}

func TestProtocolOnTheHeap(t *testing.T) {
	for seed := range uint64(150) {
		m, calls := randomModel(t, rand.New(rand.NewPCG(seed, 1)))
		release := m.share()
		err := m.playAll(calls)
		if release(); err != nil {
			t.Fatalf("seed %d, %s: %v", seed, m.name, err)
		}
	}
}
