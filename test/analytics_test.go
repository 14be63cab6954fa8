package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func runExample(t *testing.T, name, layout string, args ...string) string {
	t.Helper()
	return testkit.MustRun(t, nil, append([]string{testkit.Build(t, "cmd/hiercoll"), "run", "--layout", layout, testkit.Build(t, "examples/"+name)}, args...)...)
}

func scanAfter(t *testing.T, output, label string) (value float64) {
	t.Helper()
	_, rest, _ := strings.Cut(output, label)
	if _, err := fmt.Sscan(rest, &value); err != nil {
		t.Fatalf("no number after %q in:\n%s", label, output)
	}
	return value
}

func TestConjugateGradientsFindTheKnownSolution(t *testing.T) {
	for layout, side := range map[string]string{"1": "40", "3,1,2": "47", "1,4:cyclic": "5"} {
		if output := runExample(t, "cg", layout, "-n", side); scanAfter(t, output, "largest error") > 1e-8 {
			t.Errorf("%s: %s", layout, output)
		}
	}
}
