//go:build linux && cgo

package main

import (
	"testing"
	"time"
)

func TestOnlyASteadyRunOfCallsYields(t *testing.T) {
	for gap, want := range map[time.Duration]int{time.Millisecond: 195, 20 * time.Millisecond: 0} {
		p, yields := pace{}, 0
		for call := range 1000 {
			if p.isDue(time.Duration(call+1) * gap) {
				yields++
			}
		}
		if yields != want {
			t.Errorf("calls %v apart yielded %d times, want %d", gap, yields, want)
		}
	}
}
