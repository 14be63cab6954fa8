//go:build linux

package test

import (
	"context"
	"fmt"
	"runtime"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var overlappingRank = inWorld("overlapping", func(ctx context.Context, c *hier.Comm, _ []string) error {
	var threads []int
	for i, length := range []int{100, 1 << 20, 1 << 20} {
		if i == 2 {
			runtime.GOMAXPROCS(1)
		}
		data := make([]float32, length)
		if err := hier.StartAllreduce(ctx, c, data, data, hier.Sum).Wait(); err != nil {
			return err
		}
		threads = append(threads, runtime.GOMAXPROCS(0))
	}
	fmt.Println("threads:", threads)
	return nil
})

func TestALongRequestGetsAThreadOnOneCPUUnlessTheUserHasChosen(t *testing.T) {
	cpus, err := sys.Affinity()
	if err != nil {
		t.Fatal(err)
	}
	runtime.LockOSThread() // for good, so the thread ends with the test
	if err := sys.SetAffinity(cpus[:1]); err != nil {
		t.Fatal(err)
	}
	for variable, want := range map[string]string{"GOMAXPROCS=": "[1 2 1]", "GOMAXPROCS=1": "[1 1 1]", "GOMAXPROCS=3": "[3 3 1]"} {
		testkit.Contains(t, testkit.MustRun(t, []string{variable}, overlappingRank...), "threads: "+want)
	}
}
