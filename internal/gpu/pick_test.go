package gpu

import (
	"slices"
	"strings"
	"testing"
)

func TestAssign(t *testing.T) {
	// Each word is the GPUs that a rank sees, in its order. Capitals are near it.
	for ranks, want := range map[string][]int{
		"abcd abcd abcd abcd": {0, 1, 2, 3},
		"ab ab ab ab ab":      {0, 1, 0, 1, 0},
		"abCD abCD ABcd ABcd": {2, 3, 0, 1},
		"ABcd ABcd ABcd abCD": {0, 1, 3, 2},
		"Ab Ab aB aB":         {0, 0, 1, 1},
		"ab ba":               {0, 0},
		"ab a":                {1, 0},
		"a b a":               {0, 0, 0},
	} {
		var choices [][]Candidate
		for word := range strings.FieldsSeq(ranks) {
			var own []Candidate
			for ordinal, gpu := range word {
				own = append(own, Candidate{strings.ToLower(string(gpu)), ordinal, gpu < 'a'})
			}
			choices = append(choices, own)
		}
		if got := Assign(choices); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", ranks, got, want)
		}
	}
}
