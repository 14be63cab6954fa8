package testkit

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"sync"
	"testing"
)

// A Program is a main function that lives in a test binary, so that a test can start it as a process.
type Program func(ctx context.Context, args []string) error

const (
	programMark = "testkit-program"
	// builtVariable passes the folder of built commands on to a test that runs again under netlab.
	builtVariable = "TESTKIT_BUILT"
)

var programs = map[string]Program{}

// Register names a Program, and returns the command that runs it. Call it to set a package's variable.
// The process prints the Program's error after "error: ", and then exits with status 1.
func Register(name string, program Program) []string {
	programs[name] = program
	return []string{self(), programMark, name}
}

// Main is the TestMain of a package that uses Register or Build.
func Main(m *testing.M) {
	if len(os.Args) > 2 && os.Args[1] == programMark {
		if err := programs[os.Args[2]](context.Background(), os.Args[3:]); err != nil {
			fmt.Println("error:", err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	if os.Getenv(builtVariable) == "" {
		dir, err := os.MkdirTemp("", "hiercoll-test-")
		if err != nil {
			panic(err)
		}
		defer os.RemoveAll(dir)
		_ = os.Setenv(builtVariable, dir) // the name is valid
	}
	_ = flag.Set("test.parallel", "4") // parallel tests mostly sleep; the command line, parsed next, overrides this
	m.Run()
}

var building sync.Mutex

// Build returns the binary of one of the module's commands, such as "cmd/hiercoll". It is built once,
// with no debugging data, which would take most of the linker's time.
func Build(t testing.TB, dir string) string {
	t.Helper()
	building.Lock()
	defer building.Unlock()
	binary := filepath.Join(os.Getenv(builtVariable), filepath.Base(dir))
	if _, err := os.Stat(binary); err != nil {
		if output, err := exec.Command("go", "build", "-C", Path(dir), "-ldflags=-w", "-o", binary, ".").CombinedOutput(); err != nil {
			t.Fatalf("building %s: %v\n%s", dir, err, output)
		}
	}
	return binary
}

// Notify returns a channel on which a Program gets a signal from now on.
func Notify(s os.Signal) chan os.Signal {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, s)
	return signals
}
