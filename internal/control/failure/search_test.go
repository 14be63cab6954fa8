package failure

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const long, brief = time.Minute, time.Second

func inRound(ranks ...int) Waiting { return Waiting{For: ranks, Idle: long, Round: 7} }

func forMessage(idle time.Duration, ranks ...int) Waiting { return Waiting{For: ranks, Idle: idle} }

func waiting(started uint64, waits ...Waiting) Report { return Report{Started: started, Waits: waits} }

// searchIn returns the first holdup that rank self finds, and how many it asked.
func searchIn(reports map[int]Report, self int) (found holdup, ranks []int, asked int) {
	f := search(self, reports[self].Waits[0], reports[self].Waits[1:], func(ranks []int) (answers []Report) {
		for _, rank := range ranks {
			answers, asked = append(answers, reports[rank]), asked+1
		}
		return answers
	})
	for found = range numHoldups {
		if len(f.ranks[found]) > 0 {
			return found, f.ranks[found], asked
		}
	}
	return numHoldups, nil, asked
}

func TestTheSearchNamesTheRankThatIsNotItselfHeldUp(t *testing.T) {
	for name, k := range map[string]struct {
		reports map[int]Report
		want    holdup
		rank    int
	}{
		"behind a leader":               {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(7, inRound(2)), 2: waiting(6)}, absent, 2},
		"stopped":                       {map[int]Report{0: waiting(7, inRound(1, 2)), 1: waiting(6), 2: {Reach: Mute}}, stopped, 2},
		"dead":                          {map[int]Report{0: waiting(7, inRound(1)), 1: {Reach: Ended}}, ended, 1},
		"cut off":                       {map[int]Report{0: waiting(7, inRound(1)), 1: {Reach: Unreachable}}, unreachable, 1},
		"in its own function":           {map[int]Report{0: waiting(7, inRound(1)), 1: {Started: 6, InCall: true}}, slow, 1},
		"working":                       {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(7)}, slow, 1},
		"waiting for its node's GPUs":   {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(7, inRound(2)), 2: waiting(7, forMessage(long, 2, 3)), 3: waiting(0, forMessage(long, 2))}, slow, 2},
		"receiving heartbeats":          {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(6, forMessage(brief, 2)), 2: waiting(6)}, absent, 1},
		"receiving from the caller":     {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(6, forMessage(long, 0))}, blocked, 1},
		"stuck on an absent sender":     {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(6, forMessage(long, 2)), 2: waiting(6)}, absent, 2},
		"lately stuck on a stopped one": {map[int]Report{0: waiting(7, inRound(1)), 1: waiting(6, forMessage(brief, 2)), 2: {Reach: Mute}}, stopped, 2},
		"as a relay":                    {map[int]Report{0: waiting(0, forMessage(long, 1), forMessage(Lasting, 2)), 1: waiting(0, forMessage(long, 0)), 2: {Reach: Mute}}, stopped, 2},
		"behind a relay":                {map[int]Report{0: waiting(0, forMessage(long, 1)), 1: waiting(0, forMessage(long, 0), forMessage(Lasting, 2)), 2: {Reach: Mute}}, stopped, 2},
	} {
		if found, ranks, _ := searchIn(k.reports, 0); found != k.want || !slices.Equal(ranks, []int{k.rank}) {
			t.Errorf("%s: found holdup %d of %v, want %d of rank %d", name, found, ranks, k.want, k.rank)
		}
	}
}

// Every rank waits for a rank nearer to the culprit, and perhaps for any others too.
func TestEveryRankFindsTheOneCulpritOfAnyGraph(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		order, want := random.Perm(2+random.IntN(30)), []holdup{absent, stopped}[seed%2]
		reports := map[int]Report{order[0]: {Reach: []Reach{Answered, Mute}[seed%2], Started: 6}}
		for i := 1; i < len(order); i++ {
			awaited := []int{order[random.IntN(i)], order[random.IntN(len(order))]}
			reports[order[i]] = []Report{waiting(7, inRound(awaited...)), waiting(6, forMessage(long, awaited...))}[random.IntN(2)]
		}
		for _, self := range order[1:] {
			if found, ranks, asked := searchIn(reports, self); found != want || !slices.Equal(ranks, order[:1]) || asked >= len(order) {
				t.Fatalf("seed %d: rank %d found holdup %d of %v in %d questions, want %d of %d", seed, self, found, ranks, asked, want, order[0])
			}
		}
	}
}

func TestWitnessesTellACutLinkFromALostHost(t *testing.T) {
	yes, no, mute, far := Testimony{Answered, true}, Testimony{Answered, false}, Testimony{Witness: Mute}, Testimony{Witness: Unreachable}
	for want, cases := range map[LossKind][][]Testimony{
		LinkCut:  {{yes}, {no, far, yes}},
		HostDown: {nil, {no}, {far, no}, {mute}, {far, mute}},
		CutOff:   {{far}, {far, far, far}},
	} {
		for _, testimonies := range cases {
			if got := Classify(testimonies); got != want {
				t.Errorf("%v: got %d, want %d", testimonies, got, want)
			}
		}
	}
}
