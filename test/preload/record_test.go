//go:build system

package preload

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestLinearCallsOnOtherCommunicatorsAreAllLoggedAndTraced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	output := use(t, "openmpi").run(2, "HIER_LOG=debug HIER_LINEAR=on HIER_TRACE="+path, "short_lived", "1000")
	logged, traced := 0, 0
	for line := range strings.Lines(output) {
		if strings.Contains(line, "\tMPI_Allreduce\t") && strings.Contains(line, `"algorithm": "linear"`) && strings.Contains(line, `"bytes": 8000`) {
			logged++
		}
	}
	for _, event := range testkit.Decode[testkit.Trace](t, testkit.ReadFile(t, path)).TraceEvents {
		if event.Name == "MPI_Allreduce" {
			traced++
		}
	}
	// The launcher tears some lines of the two ranks.
	if logged < 4000 || traced != 2*4000 {
		t.Errorf("%d calls are logged, and %d traced", logged, traced)
	}
}

func TestPlainMPIIsCountedAndTimedToo(t *testing.T) {
	output := use(t, "openmpi").run(2, "HIER_LOG=debug HIER_MPI=none", "callbacks")
	testkit.Contains(t, output, "served 0 calls and passed 50", "s in 1 calls of MPI_Ibarrier", `"passed to MPI": "HIER_MPI is none"`)
}
