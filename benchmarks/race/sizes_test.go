package main

import (
	"slices"
	"testing"
)

func TestDrawnSizesCoverTheRange(t *testing.T) {
	for seed := range uint64(100) {
		sizes := drawSizes(seed, 16, 64, 4*mib, 4)
		if len(sizes) != 16 || !slices.Equal(sizes, drawSizes(seed, 16, 64, 4*mib, 4)) || slices.Equal(sizes, drawSizes(seed+1, 16, 64, 4*mib, 4)) {
			t.Fatalf("seed %d does not stand for its own 16 sizes: %v", seed, sizes)
		}
		for octave, size := range sizes {
			if size < 64<<octave || size >= 128<<octave || size%4 != 0 {
				t.Fatalf("seed %d: size %d is %d", seed, octave, size)
			}
		}
	}
}

func TestHeadlineIsTheMedianRun(t *testing.T) {
	got := medianOfRuns([][]summary{{{name: "a", worst: 1.0, mean: 3.0}}, {{name: "a", worst: 1.4, mean: 1.5}}, {{name: "a", worst: 1.2, mean: 1.7}}})
	if want := []summary{{name: "a", worst: 1.2, mean: 1.7}}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}
