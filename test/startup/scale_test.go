//go:build system

package startup

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// measureInit prints how long Init took from the last rank's call, and the ranks' descriptors after two Allreduces.
var measureInit = testkit.Register("measure-init", func(ctx context.Context, _ []string) error {
	called := time.Now().UnixMicro()
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	returned := time.Now().UnixMicro()
	if err := checkSums(ctx, c); err != nil {
		return err
	}
	files, _ := os.ReadDir("/proc/self/fd")
	most, total := []int64{called, returned, int64(len(files))}, []int{len(files)}
	if err := hier.Allreduce(ctx, c, most, most, hier.Max); err != nil {
		return err
	}
	if err = hier.Allreduce(ctx, c, total, total, hier.Sum); err == nil && c.Rank() == 0 {
		fmt.Printf("Init took %d ms; descriptors: %d on average, %d at most\n", (most[1]-most[0])/1000, total[0]/c.Size(), most[2])
	}
	return err
})

func TestManyRanks(t *testing.T) {
	hiercoll(t)
	if !testkit.InNetlab(t, 16, "none") {
		return
	}
	mostFiles := func(hosts, each int) (most int) {
		var list []string
		for host := range hosts {
			list = append(list, fmt.Sprintf("%s:%d", testkit.Host(host), each))
		}
		began := time.Now()
		output := testkit.MustRun(t, nil, run(t, "--ssh", "on", "-H", strings.Join(list, ","), measureInit)...)
		t.Logf("%dx%d, whole job %v: %s", hosts, each, time.Since(began).Round(10*time.Millisecond), output)
		if _, err := fmt.Sscanf(output, "Init took %d ms; descriptors: %d on average, %d at most", new(int), new(int), &most); err != nil {
			t.Fatal(err)
		}
		return most
	}
	// With 256 ranks on a few cores, some waits last over a second. A leader and each of its node's 15 other ranks then link to each other.
	const watchLinks = 2 * 15
	if small, large := mostFiles(2, 13), mostFiles(16, 16); large > 2*small+watchLinks {
		t.Errorf("ten times the ranks take %d descriptors in place of %d", large, small)
	}
}
