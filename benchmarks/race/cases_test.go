package main

import (
	"slices"
	"testing"
)

func TestGlobsChooseCases(t *testing.T) {
	for glob, want := range map[string]int{"2x1": 1, "4,4": 1, "5x1-0.2ms": 1, "*-10ms": 3, "*ms": 12, "*-capped": 2, "*-int8": 2, "7x1": 0, "[": 0} {
		if chosen, err := choose([]string{glob}); len(chosen) != want || (err != nil) != (want == 0) {
			t.Errorf("%q chose %d cases, not %d: %v", glob, len(chosen), want, err)
		}
	}
	if chosen, _ := choose(nil); len(chosen) != len(scenarios)-len(slowLinkScenarios()) {
		t.Errorf("%d cases run by default", len(chosen))
	}
}

func TestSizesOnDelayedLinksEndInTheLongest(t *testing.T) {
	delayed, _ := choose([]string{"*ms"})
	for _, c := range delayed {
		for _, collective := range []string{"allreduce", "bcast", "allgather"} {
			for seed := range uint64(20) {
				r := newRace(settings{collective: collective, datatype: "float32"}, c, seed)
				last := r.sizes[len(r.sizes)-1]
				if !slices.IsSorted(r.sizes) || last <= 25*mib-r.unit() || last > 25*mib || last%r.unit() != 0 {
					t.Fatalf("%s, %s, seed %d: %v", c.name, collective, seed, r.sizes)
				}
			}
		}
	}
}

func TestFloorIsNoPeer(t *testing.T) {
	var rs results
	rs.add(gloo, peer, []float64{3})
	rs.add(wireFloor, limit, []float64{1})
	if got := rs.bestPeer(0, 0); got != 3 {
		t.Fatalf("the best peer took %g", got)
	}
}
