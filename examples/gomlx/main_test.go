package main

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

func TestRanksLearnAsOneDoes(t *testing.T) {
	t.Chdir(testkit.Path()) // the documented command runs from the root, in another module
	alone := trainOn(t, "1x1", 1)
	if first, last := alone[0], alone[len(alone)-1]; !(last < first/20) {
		t.Errorf("the loss went from %g to %g: it did not learn", first, last)
	}
	// Three ranks have unequal shares of a batch.
	for layout, ranks := range map[string]int{"2x2": 4, "1x3": 3} {
		t.Run(layout, func(t *testing.T) {
			together := trainOn(t, layout, ranks)
			if !slices.EqualFunc(together, alone, func(a, b float64) bool { return math.Abs(a-b) <= 1e-4*b }) {
				t.Errorf("the losses are %v, but one rank's are %v", together, alone)
			}
		})
	}
}

// trainOn runs the example, checks that all ranks end with the same weights, and returns the losses.
func trainOn(t *testing.T, layout string, ranks int) (losses []float64) {
	t.Helper()
	output := testkit.MustRun(t, nil, testkit.Build(t, "cmd/hiercoll"), "run", "--layout", layout, "./examples/gomlx")
	t.Log("\n" + output)
	hashes := regexp.MustCompile(`has weights \w+`).FindAllString(output, -1)
	if len(hashes) != ranks || len(slices.Compact(hashes)) != 1 {
		t.Errorf("want the same weights on %d rank(s)", ranks)
	}
	for _, match := range regexp.MustCompile(`loss (\S+)`).FindAllStringSubmatch(output, -1) {
		loss, err := strconv.ParseFloat(match[1], 64)
		if err != nil {
			t.Fatal(err)
		}
		losses = append(losses, loss)
	}
	if want := 1 + steps/logEvery; len(losses) != want {
		t.Fatalf("got %d losses, want %d", len(losses), want)
	}
	return losses
}
