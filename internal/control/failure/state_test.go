package failure

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/internal/fault"
)

// A world is ranks' States, joined by links that keep their order. The test chooses what happens next.
type world struct {
	random  *rand.Rand
	states  []State
	peers   [][]int
	links   map[[2]int][]message // from, to
	halted  []bool               // dead, or stopped for now
	knows   []map[int]bool       // the deaths that each has heard of
	history []string
}

// A message is a notice, or else the news that a rank has died.
type message struct {
	Notice
	died int
}

func newWorld(seed uint64) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), links: map[[2]int][]message{}}
	size := 2 + w.random.IntN(14)
	w.states, w.peers, w.halted = make([]State, size), make([][]int, size), make([]bool, size)
	for rank := range size {
		w.states[rank], w.knows = State{Rank: rank, Size: size}, append(w.knows, map[int]bool{})
		for distance := 1; distance < size; distance *= 4 {
			other := (rank + distance) % size
			w.peers[rank], w.peers[other] = append(w.peers[rank], other), append(w.peers[other], rank)
		}
	}
	return w
}

func (w *world) send(from int, m message) {
	for _, to := range w.peers[from] {
		w.links[[2]int{from, to}] = append(w.links[[2]int{from, to}], m)
	}
}

func (w *world) tell(from int, notices []Notice) {
	for _, n := range notices {
		w.send(from, message{Notice: Notice{n.Step, n.Fault.Remote()}})
	}
}

// deliver passes on one message, and reports whether there was one.
func (w *world) deliver() bool {
	var ready [][2]int
	for from, peers := range w.peers {
		for _, to := range peers {
			if len(w.links[[2]int{from, to}]) > 0 && !w.halted[to] {
				ready = append(ready, [2]int{from, to})
			}
		}
	}
	if ready == nil {
		return false
	}
	link := ready[w.random.IntN(len(ready))]
	m, to := w.links[link][0], link[1]
	w.links[link] = w.links[link][1:]
	switch {
	case m.Fault != nil:
		w.tell(to, w.states[to].Hear(m.Notice))
	case !w.knows[to][m.died]:
		w.knows[to][m.died] = true
		w.send(to, m)
		w.tell(to, w.states[to].Remove(fault.New(fault.Died, m.died, "died").At(5)))
	}
	return true
}

func (w *world) deliverSome() {
	for n := w.random.IntN(2 * len(w.states)); n > 0 && w.deliver(); n-- {
	}
}

func (w *world) deliverAll() {
	for w.deliver() {
	}
}

// failSome has calls fail on a few ranks, and returns the earliest round of any.
func (w *world) failSome(accused []int) (earliest uint64) {
	earliest = 100
	for range 1 + w.random.IntN(5) {
		rank := w.random.IntN(len(w.states))
		for w.halted[rank] {
			rank = w.random.IntN(len(w.states))
		}
		f := fault.New([]fault.Kind{fault.Canceled, fault.Mismatch, fault.Timeout, fault.Left}[w.random.IntN(4)], rank, "from %d", rank).At(1 + w.random.Uint64N(4))
		f.Ranks, earliest = accused, min(earliest, f.Round)
		w.history = append(w.history, fmt.Sprintf("%d fails in round %d", rank, f.Round))
		w.tell(rank, w.states[rank].Propose(f))
		w.deliverSome()
	}
	return earliest
}

func (w *world) expectOneCause(t *testing.T, seed uint64, earliest uint64) {
	t.Helper()
	var first *fault.Fault
	for rank := range w.states {
		s := &w.states[rank]
		if w.halted[rank] {
			continue
		}
		if first == nil {
			first = s.Cause()
		}
		if s.Cause() == nil || !slices.Equal(s.Cause().Text, first.Text) || s.Cause().Rank != first.Rank || s.Limit().Round != earliest {
			t.Fatalf("seed %d, %q: rank %d has the cause %v and the limit %d; want %v and %d", seed, w.history, rank, s.Cause(), s.Limit().Round, first, earliest)
		}
	}
}

func TestAllRanksDecideAlikeWithoutATimer(t *testing.T) {
	for seed := range uint64(1500) {
		w := newWorld(seed)
		var dead []int
		if victim := w.random.IntN(len(w.states)) * w.random.IntN(2); w.random.IntN(2) == 0 { // often the one who would decide
			dead, w.halted[victim] = []int{victim}, true
			w.send(victim, message{died: victim})
			w.deliverSome()
		}
		earliest := w.failSome(nil)
		w.deliverAll()
		w.expectOneCause(t, seed, earliest)
		for rank := range w.states {
			if failed := failedRanks(w.states[rank]); !w.halted[rank] && !slices.Equal(failed, dead) {
				t.Fatalf("seed %d: rank %d knows of the failed ranks %v, not %v", seed, rank, failed, dead)
			}
		}
	}
}

func TestAllRanksDecideAlikeWhenTheFirstIsStopped(t *testing.T) {
	for seed := range uint64(1500) {
		w := newWorld(seed)
		w.halted[0] = true
		earliest := w.failSome([][]int{nil, {0}}[seed%2])
		w.deliverAll()
		for _, rank := range w.random.Perm(len(w.states)) { // their Grace periods end in any order
			if !w.halted[rank] {
				w.tell(rank, w.states[rank].Settle())
				w.deliverSome()
			}
		}
		w.halted[0] = false
		if seed%3 == 0 { // its own call fails before it has read the news
			w.tell(0, w.states[0].Propose(fault.New(fault.Expired, 0, "its own").At(earliest)))
		}
		w.deliverAll()
		w.expectOneCause(t, seed, earliest)
	}
}

func TestANewLinkBringsAllTheNews(t *testing.T) {
	for seed := range uint64(200) {
		w := newWorld(seed)
		late := len(w.states) - 1
		w.halted[late] = true
		earliest := w.failSome(nil)
		w.deliverAll()
		clear(w.links) // it has missed all that
		w.halted[late] = false
		w.tell(0, w.states[0].News())
		w.deliverAll()
		w.expectOneCause(t, seed, earliest)
	}
}

func TestDeparturesRevokeNothingAndMostGoNoFurther(t *testing.T) {
	s := State{Rank: 9, Size: 10}
	for _, k := range []struct {
		rank         int
		round, limit uint64
		isPassedOn   bool
	}{{4, 7, 7, true}, {5, 7, 7, false}, {6, 8, 7, false}, {0, 7, 7, true}, {7, 3, 3, true}, {9, 9, 3, true}} {
		tell := s.Hear(Notice{Departed, fault.New(fault.Left, k.rank, "left").At(k.round)})
		if (len(tell) == 1) != k.isPassedOn || s.Limit().Round != k.limit || s.Revoked() || s.Gone(k.rank) == nil || len(failedRanks(s)) > 0 {
			t.Errorf("after %+v: told %v, in the state %+v", k, tell, s)
		}
	}
}

func TestALostHostTakesAllItsRanks(t *testing.T) {
	s, lost := State{Rank: 3, Size: 4}, fault.New(fault.Lost, 0, "lost")
	lost.Ranks = []int{0, 1}
	s.Remove(lost)
	s.Remove(fault.New(fault.Died, 2, "died"))
	if s.Propose(lost); !slices.Equal(failedRanks(s), []int{0, 1, 2}) || s.Cause() == nil {
		t.Errorf("the failed ranks are %v, and the cause is %v", failedRanks(s), s.Cause())
	}
}

// failedRanks lists the ranks that are known to have died or lost their host.
func failedRanks(s State) []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.gone)), func(rank int) bool { return s.gone[rank].Kind == fault.Left })
}
