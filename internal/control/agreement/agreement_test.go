package agreement

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

var runs = flag.Int("agreement.runs", 20_000, "how many random histories each test tries")

// A packet is a message, a proposal that is passed on, or with neither, the end of its sender.
type packet struct {
	message    *Message
	isQuestion bool
	proposal   *Proposal
}

// A world is ranks with a link from each to each. A link keeps its order, and one that has lost packets never shows an end.
type world struct {
	random        *rand.Rand
	states        []State
	dead, entered []bool
	queues        [][][]packet
	cut, broken   [][]bool
}

func square[T any](size int) [][]T {
	rows := make([][]T, size)
	for i := range rows {
		rows[i] = make([]T, size)
	}
	return rows
}

func newWorld(seed, size int) *world {
	w := &world{
		random: rand.New(rand.NewPCG(uint64(seed), 0)), states: make([]State, size), dead: make([]bool, size), entered: make([]bool, size),
		queues: square[[]packet](size), cut: square[bool](size), broken: square[bool](size),
	}
	for rank := range w.states {
		w.states[rank].Start(rank, size)
	}
	return w
}

func (w *world) sendToAll(from int, p packet) {
	for to := range w.states {
		if to != from {
			w.queues[from][to] = append(w.queues[from][to], p)
		}
	}
}

func (w *world) change(rank int, change func(*State)) {
	s := &w.states[rank]
	before := s.Latest()
	if change(s); s.Latest() != before {
		w.sendToAll(rank, packet{proposal: s.Latest()})
	}
}

func (w *world) enter(rank int) {
	w.entered[rank] = true
	w.change(rank, func(s *State) { s.Enter(fmt.Sprint(rank%2), make(Fates, len(w.states))) })
}

func (w *world) kill(rank int) {
	w.dead[rank] = true
	w.sendToAll(rank, packet{})
}

func (w *world) send(from, to int, isQuestion bool) {
	m, _ := w.states[from].Message()
	w.queues[from][to] = append(w.queues[from][to], packet{message: &m, isQuestion: isQuestion})
}

func (w *world) deliver(from, to int) {
	if len(w.queues[from][to]) == 0 || w.cut[from][to] || w.dead[to] {
		return
	}
	p := w.queues[from][to][0]
	w.queues[from][to] = w.queues[from][to][1:]
	w.change(to, func(s *State) {
		switch {
		case p.message != nil:
			s.Hear(from, *p.message)
		case p.proposal != nil:
			s.HearOf(from, p.proposal)
		case !w.broken[from][to]:
			s.Learn(Dead, from)
		}
	})
	if p.isQuestion {
		w.send(to, from, false)
	}
}

func (w *world) partition(sides []int) {
	for a := range sides {
		for b := range sides {
			w.cut[a][b] = sides[a] != sides[b]
		}
	}
}

// ask has a rank try one that it awaits. If it is impatient, it gives up on one that is stopped, absent or out of reach.
func (w *world) ask(rank, other int, isImpatient bool) {
	switch {
	case w.dead[other] && (!w.cut[rank][other] || w.random.IntN(8) == 0): // a witness says so, and what the rank had sent is still on its way
		w.change(rank, func(s *State) { s.Learn(Ended, other) })
	case isImpatient && (w.cut[rank][other] || !w.states[other].isOpen() && !w.states[other].isDecided()):
		if !w.cut[rank][other] {
			m, _ := w.states[other].Message()
			w.change(rank, func(s *State) { s.Hear(other, m) })
		}
		w.change(rank, func(s *State) { s.Learn(Silent, other) })
	default:
		w.send(rank, other, true)
	}
}

// strike changes the network, and kills some ranks. Those that know most are the likeliest, since their deaths hide most.
func (w *world) strike(isFirst bool) {
	size := len(w.states)
	if isFirst || w.random.IntN(3) == 0 {
		sides := make([]int, size)
		for rank := range sides {
			sides[rank] = w.random.IntN(2)
		}
		w.partition(sides)
	}
	mends, loses, kills := w.random.IntN(8), w.random.IntN(2) == 0, w.random.IntN(4)
	for a := range size {
		if knows := w.states[a].Latest() != nil; !w.dead[a] && (knows && w.random.IntN(4) < kills || w.random.IntN(30) == 0) {
			for b := range size {
				if w.cut[a][b] && loses {
					w.queues[a][b], w.broken[a][b] = nil, true
				}
			}
			w.kill(a)
		}
		for b := range size {
			if w.random.IntN(3)+4 < mends || w.dead[a] && mends%2 == 0 {
				w.cut[a][b], w.cut[b][a] = false, false
			}
		}
	}
}

// step takes one random step of one rank.
func (w *world) step(a int) {
	b, awaited := w.random.IntN(len(w.states)), w.states[a].Awaited()
	switch choice := w.random.IntN(200); {
	case w.dead[a]:
	case choice == 0:
		w.states[a].Leave()
	case choice < 30 && !w.states[a].isOpen():
		w.enter(a)
	case choice > 70 || len(awaited) == 0:
		for range w.random.IntN(4) {
			w.deliver(b, a)
		}
	case choice == 1: // the other rank may only be slow
		w.change(a, func(s *State) { s.Learn(Silent, awaited[b%len(awaited)]) })
	default:
		w.ask(a, awaited[b%len(awaited)], choice%2 == 0)
	}
}

// settle lets everything arrive, and every timeout pass, until no live rank waits.
func (w *world) settle(t *testing.T) {
	for turn := 0; ; turn++ {
		isWaiting := false
		for _, rank := range w.random.Perm(len(w.states)) {
			for _, other := range w.states[rank].Awaited() {
				if !w.dead[rank] {
					isWaiting = true
					w.ask(rank, other, turn%8 == 7)
				}
			}
			for from := range w.states {
				for range len(w.queues[from][rank]) {
					w.deliver(from, rank)
					w.check(t)
				}
			}
		}
		if !isWaiting {
			return
		} else if turn > 2000 {
			t.Fatalf("the ranks never stop: %+v", w.states)
		}
	}
}

// check compares the decisions of all live ranks.
func (w *world) check(t *testing.T) (decision *Proposal) {
	for rank := range w.states {
		own, _ := w.states[rank].Outcome()
		if own == nil || w.dead[rank] {
			continue
		}
		if decision != nil && (!slices.Equal(own.Fates, decision.Fates) || !slices.Equal(own.Notes, decision.Notes)) {
			t.Fatalf("rank %d has decided %+v, and another %+v", rank, own, decision)
		}
		decision = own
	}
	return decision
}

func eachHistory(t *testing.T, runs int, try func(w *world)) {
	seed := 0
	defer func() {
		if t.Failed() {
			t.Logf("the seed is %d", seed)
		}
	}()
	for ; seed < runs; seed++ {
		try(newWorld(seed, 1+seed%7))
	}
}

func TestNoTwoLiveRanksDecideDifferently(t *testing.T) {
	decided := 0
	eachHistory(t, *runs, func(w *world) {
		for phase := range 1 + w.random.IntN(5) {
			w.strike(phase == 0)
			running := w.random.Perm(len(w.states))[w.random.IntN(1+len(w.states)/2):] // the others are stopped
			for range w.random.IntN(15 * len(running) * len(running)) {
				w.step(running[w.random.IntN(len(running))])
				w.check(t)
			}
			if w.random.IntN(2) == 0 {
				for _, rank := range running {
					if !w.dead[rank] && !w.states[rank].isOpen() {
						w.enter(rank)
					}
				}
				w.settle(t)
			}
		}
		if w.settle(t); w.check(t) != nil {
			decided++
			for _, rank := range w.check(t).Fates.Ranks(Present) {
				if !w.entered[rank] {
					t.Fatalf("rank %d is in the group, and never asked to be", rank)
				}
			}
		}
	})
	if t.Logf("%d of %d histories ended in a decision", decided, *runs); decided < *runs/3 {
		t.Error("that is too few to show anything")
	}
}

// The naive rule, for faults that have all happened before the ranks enter.
func TestTheSideWithAMajorityOfTheLivingGoesOn(t *testing.T) {
	eachHistory(t, *runs/4, func(w *world) {
		sides, living := make([]int, len(w.states)), 0
		present := map[int][]int{}
		for rank := range w.states {
			if w.random.IntN(4) == 0 {
				w.kill(rank)
				for other := range w.states {
					w.deliver(rank, other)
				}
			}
		}
		for rank := range w.states {
			sides[rank] = w.random.IntN(4) / 3
		}
		w.partition(sides)
		for rank := range w.states {
			if w.dead[rank] {
				continue
			}
			if living++; w.random.IntN(6) > 0 {
				present[sides[rank]] = append(present[sides[rank]], rank)
				w.enter(rank)
			}
		}
		w.settle(t)
		for _, ranks := range present {
			for _, rank := range ranks {
				decision, noQuorum := w.states[rank].Outcome()
				if goesOn := 2*len(ranks) > living; goesOn != (noQuorum == nil) || goesOn && !slices.Equal(decision.Fates.Ranks(Present), ranks) {
					t.Fatalf("of %d living, %v are together, and rank %d has %+v, %v", living, ranks, rank, decision, noQuorum)
				}
			}
		}
	})
}

func TestDeathsAloneNeverStopTheSurvivors(t *testing.T) {
	eachHistory(t, *runs/4, func(w *world) {
		for _, rank := range w.random.Perm(len(w.states)) {
			w.enter(rank)
		}
		for range w.random.IntN(300) {
			a, b := w.random.IntN(len(w.states)), w.random.IntN(len(w.states))
			switch awaited := w.states[a].Awaited(); {
			case w.dead[a] || w.random.IntN(3) > 0:
				w.deliver(a, b)
			case w.random.IntN(8) == 0:
				w.kill(a)
			case len(awaited) > 0:
				w.ask(a, awaited[b%len(awaited)], false)
			}
		}
		w.settle(t)
		for rank := range w.states {
			if decision, _ := w.states[rank].Outcome(); !w.dead[rank] && (decision == nil || decision.Fates[rank] != Present) {
				t.Fatalf("rank %d lives, and has %+v", rank, decision)
			}
		}
	})
}

func TestOfTwoRanksThatCannotReachEachOtherOneIsLeftOut(t *testing.T) {
	for _, cut := range [][2]int{{0, 1}, {0, 2}, {1, 2}} {
		eachHistory(t, 20, func(w *world) {
			w = newWorld(w.random.Int(), 3)
			w.cut[cut[0]][cut[1]], w.cut[cut[1]][cut[0]] = true, true
			for rank := range w.states {
				fates := make(Fates, 3)
				if i := slices.Index(cut[:], rank); i >= 0 {
					fates[cut[1-i]] = Silent
				}
				w.change(rank, func(s *State) { s.Enter("", fates) })
			}
			w.settle(t)
			if d := w.check(t); d == nil || len(d.Fates.Ranks(Present)) != 2 || d.Fates[cut[0]] == d.Fates[cut[1]] {
				t.Fatalf("with %v cut, the decision is %+v", cut, d)
			}
		})
	}
}

func TestEachNoteIsKeptOnce(t *testing.T) {
	w := newWorld(0, 5)
	for rank := range w.states {
		w.enter(rank)
	}
	w.settle(t)
	if notes := w.check(t).Notes; !reflect.DeepEqual(notes, []Note{{0, "0"}, {1, "1"}}) {
		t.Error(notes)
	}
}

func TestOneRanksRetriesCostTheOthersNothing(t *testing.T) {
	w := newWorld(0, 3)
	w.enter(0)
	for range 100 {
		w.enter(1)
		w.send(1, 0, true)
		w.deliver(1, 0)
		w.states[1].Leave()
	}
	w.enter(1)
	w.enter(2)
	if w.settle(t); len(w.check(t).Fates.Ranks(Present)) != 3 {
		t.Error(w.check(t))
	}
}

// The random histories need over 100,000 runs to find either of these.
func TestALateDecisionOfAnEndedRankCannotSplitTheRest(t *testing.T) {
	var coordinator, voter State
	coordinator.Start(1, 3)
	voter.Start(2, 3)
	tell := func(to, from *State) {
		m, _ := from.Message()
		to.Hear(from.rank, m)
	}
	coordinator.Enter("", make(Fates, 3))
	voter.Enter("", make(Fates, 3))
	voter.follow(1)
	tell(&coordinator, &voter)
	coordinator.Learn(Ended, 0)
	voter.HearOf(1, coordinator.Latest())
	if tell(&coordinator, &voter); coordinator.isDecided() {
		t.Fatal("a voter that would still take rank 0's decision has counted")
	}
	voter.Learn(Ended, 0)
	tell(&coordinator, &voter)
	if voter.HearOf(0, &Proposal{Decided: true, Fates: make(Fates, 3)}); !coordinator.isDecided() || voter.isDecided() {
		t.Errorf("the coordinator has %+v, and the voter %+v", coordinator.Latest(), voter.Latest())
	}
}
