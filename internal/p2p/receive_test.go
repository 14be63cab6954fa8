package p2p

import (
	"slices"
	"testing"
)

func TestALongQueueLosesItsFirstWithoutMoving(t *testing.T) {
	all := make([]*int, 3*shortQueue)
	for i := range all {
		all[i] = new(i)
	}
	for i := range all {
		if got := without(slices.Clone(all), i); !slices.Equal(got, slices.Concat(all[:i], all[i+1:])) {
			t.Errorf("the wrong elements are left without %d", i)
		}
	}
	if second := &all[1]; &without(all, 0)[0] != second {
		t.Error("the rest was moved")
	}
}
