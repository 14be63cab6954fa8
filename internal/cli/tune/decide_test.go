package tune

import "testing"

func TestOnlyAClearAndSteadyGainReplacesAuto(t *testing.T) {
	steady := [][]float64{{10, 10, 10, 10, 10}, {5, 5, 9.5, 10, 10}, {8, 20, 20, 5, 5}}
	noisy := [][]float64{{10, 10, 10, 10, 10}, {5, 5, 9.5, 10, 10}, {8, 20, 20, 10, 5}}
	times := [rounds][][]float64{steady, noisy, steady}
	one := trial{candidates: []string{auto, "ring", "pairwise"}, sizes: powers(4<<10, 4, 1<<20), bySize: true}
	if value, gain := one.decide(times); value != "ring:2k-32k,pairwise:512k-" || gain != 2 {
		t.Errorf("by size, got %q and %v", value, gain)
	}
	one.bySize = false
	if value, _ := one.decide(times); value != "ring" {
		t.Errorf("for all sizes, got %q", value)
	}
}
