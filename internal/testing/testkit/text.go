package testkit

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Contains fails the test unless text holds every part.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// Matches returns what the first group of a pattern holds in each match. ^ and $ match at every line.
func Matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// Decode fails the test unless text is the JSON of a T.
func Decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%.10000s", err, text)
	}
	return value
}

// A Trace is what tests read of the file that HIER_TRACE names.
type Trace struct {
	TraceEvents []struct {
		Name, Ph string
		Pid      int
		Dur      float64
	}
}

// ReadFile fails the test unless it can read the file.
func ReadFile(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// WriteFile makes a file that its owner may also run, and any folders above it. It returns path.
func WriteFile(t testing.TB, path, text string) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o700)); err != nil {
		t.Fatal(err)
	}
	return path
}

// SocketDir is t.TempDir with a name that leaves room for a socket's.
func SocketDir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "") //nolint:usetesting // TempDir's names are too long
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}
