package testkit

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// RecordedMachines lists the sysfs archives of hwloc's test data, if they lie beside the checkout.
func RecordedMachines(t testing.TB) []string {
	t.Helper()
	archives, _ := filepath.Glob(Path("..", "shared", "data", "topologies", "*.tar.bz2"))
	if len(archives) == 0 { // no installer can provide them, so CI skips too
		t.Skip("it needs the recorded machines in ../shared/data/topologies")
	}
	NeedProgram(t, "bzip2", "bzip2")
	return archives
}

// Unpack returns the root of the recorded machine whose name holds part.
func Unpack(t testing.TB, part string) string {
	t.Helper()
	for _, archive := range RecordedMachines(t) {
		if strings.Contains(archive, part) {
			root := t.TempDir()
			if output, err := exec.Command("tar", "-xf", archive, "-C", root, "--strip-components=1").CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, output)
			}
			return root
		}
	}
	t.Fatalf("no recorded machine is named %s", part)
	return ""
}
