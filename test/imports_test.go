package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// layers is the table in docs/architecture.md.
var layers = []string{
	"cmd internal/libhiercoll mpi examples benchmarks test", "internal/cli", "internal/testing internal/gpu/cuda/standin", "gpuipc ddp hiertest", "internal/gpu", "hier",
	"internal/comm", "internal/resize internal/memory", "internal/setup", "internal/trial", "internal/step", "internal/coll", "internal/p2p", "internal/transport", "internal/multicast", "shm inter", "internal/control", "internal/trace",
	"internal/plan", "internal/config", "internal/fault", "internal/call", "internal/phrase internal/kernel internal/wait", "internal/sys topo",
}

func TestImportsPointDown(t *testing.T) {
	const module = "github.com/hiercoll/hiercoll/"
	layerOf := func(path string) int {
		return slices.IndexFunc(layers, func(layer string) bool {
			return slices.ContainsFunc(strings.Fields(layer), func(dir string) bool { return strings.HasPrefix(path+"/", module+dir+"/") })
		})
	}
	listing := testkit.MustRun(t, nil, "go", "list", "-C", testkit.Path(), "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")
	for line := range strings.Lines(listing) {
		paths := strings.Fields(line)
		if !strings.HasPrefix(paths[0], module) { // go reports its downloads
			continue
		}
		if layerOf(paths[0]) < 0 {
			t.Errorf("%s is in no layer", paths[0])
		}
		for _, imported := range paths[1:] {
			if strings.HasPrefix(imported, module) && layerOf(imported) < layerOf(paths[0]) {
				t.Errorf("%s imports %s", paths[0], imported)
			}
		}
	}
}
