// Package testkit is what the project's tests share: real processes as ranks,
// test hosts, and the tools that some tests need.
package testkit

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
)

// Need skips the test unless ok. CI provides everything, so there it fails instead.
func Need(t testing.TB, ok bool, reason string) {
	t.Helper()
	if !ok && os.Getenv("CI") != "" {
		t.Fatal("this must run in CI, but it needs " + reason)
	} else if !ok {
		t.Skip("it needs " + reason)
	}
}

// NeedProgram returns the path of a program from a Debian package.
func NeedProgram(t testing.TB, name, debianPackage string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Need(t, err == nil, name+", from Debian's "+debianPackage)
	return path
}

// NeedConda returns the folder that `scripts/conda-env name` has installed.
func NeedConda(t testing.TB, name string) string {
	t.Helper()
	cache, _ := os.UserCacheDir() // without one, nothing is found
	prefix := filepath.Join(cache, "hiercoll", name)
	_, err := os.Stat(filepath.Join(prefix, ".packages"))
	Need(t, err == nil, "`scripts/conda-env "+name+"`")
	return prefix
}

// NeedCheckout skips a test that was built with -trimpath, to run on another machine.
func NeedCheckout(t testing.TB) {
	t.Helper()
	Need(t, filepath.IsAbs(Path()), "the project's source")
}

// Path returns the path of a file of the checkout.
func Path(elements ...string) string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..", "..", filepath.Join(elements...))
}

func self() string {
	path, _ := os.Executable() // starting it fails and says so
	return path
}
