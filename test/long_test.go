//go:build system

package test

import (
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// These need only Go, but take too long for the plain tests.

func TestTuneWritesAFileThatAJobReads(t *testing.T) {
	file := filepath.Join(t.TempDir(), "tuned.env")
	testkit.MustRun(t, nil, command(t, "tune --layout 2x1 -o "+file)...)
	settings := testkit.MustRun(t, []string{"HIER_CONFIG=" + file}, command(t, "env")...)
	if lines := strings.Count(settings, file+" line"); lines != 8 {
		t.Errorf("%d settings came from the file:\n%s", lines, settings)
	}
	again, _ := testkit.Run(t, nil, command(t, "tune -o "+file)...)
	testkit.Contains(t, again, "exists", "--force")
}

func TestKMeansHoldsItsDataOnceAndAgreesWithOneRank(t *testing.T) {
	centres := regexp.MustCompile(`centre \d+: .*`)
	want := centres.FindAllString(runExample(t, "kmeans", "1", "-steps", "3"), -1)
	for layout, nodes := range map[string]float64{"8": 1, "3,2": 2} {
		output := runExample(t, "kmeans", layout, "-steps", "3")
		if len(want) != 10 || !slices.Equal(centres.FindAllString(output, -1), want) {
			t.Errorf("%s: the centres differ from %q:\n%s", layout, want, output)
		}
		if copies := scanAfter(t, output, "shared images") / scanAfter(t, output, "images:"); math.Abs(copies-nodes) > 0.1 {
			t.Errorf("%s: the images are held %.2f times:\n%s", layout, copies, output)
		}
	}
}
