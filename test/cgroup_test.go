//go:build system

package test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var greedyRank = testkit.Register("greedy", func(ctx context.Context, args []string) error {
	c, err := hier.Init(ctx)
	for values := make([]byte, 1<<20); err == nil; {
		if args[0] == "Alloc" {
			var buffer []byte
			buffer, err = hier.Alloc[byte](ctx, c, 30<<20)
			clear(buffer)
		} else if dup, dupErr := c.Dup(ctx); dupErr != nil {
			err = dupErr
		} else if err = hier.Allreduce(ctx, dup, values, values, hier.Sum); err == nil && args[0] == "Send" {
			err = hier.SendRecv(ctx, dup, values[1<<19:], c.Rank()^1, values[:1<<19], c.Rank()^1, 0)
		}
	}
	return errors.Join(err, c.Close())
})

// limitedCgroup makes a memory cgroup inside this process's own, and returns the command that runs another in it.
func limitedCgroup(t *testing.T, bytes int) []string {
	own, _ := os.ReadFile("/proc/self/cgroup")
	for pattern, limitFile := range map[string]string{`:(memory):(.*)`: "memory.limit_in_bytes", `(?m)^0:():(.*)`: "memory.max"} {
		match := regexp.MustCompile(pattern).FindStringSubmatch(string(own))
		if match == nil {
			continue
		}
		dir, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup", match[1], match[2]), "hiercoll-test-") //nolint:usetesting // it is a cgroup
		if err != nil {
			continue
		}
		t.Cleanup(func() { os.Remove(dir) })
		if _, err := os.Stat(filepath.Join(dir, limitFile)); err == nil && os.WriteFile(filepath.Join(dir, limitFile), []byte(strconv.Itoa(bytes)), 0) == nil {
			return []string{"sh", "-ec", `echo $$ >"$0"; exec "$@"`, filepath.Join(dir, "cgroup.procs")}
		}
	}
	testkit.Need(t, false, "a memory cgroup that it may divide")
	return nil
}

func TestRunningOutOfACgroupsMemoryIsAnError(t *testing.T) {
	limited := limitedCgroup(t, 200<<20)
	for _, k := range [][2]string{{"2", "Dup"}, {"2", "Send"}, {"2x2", "Dup"}, {"2x2", "Alloc"}, {"4x1", "Alloc"}} {
		testkit.StartRanks(t, k[0], nil, slices.Concat(limited, greedyRank, k[1:])...).Ends(1, "the cgroup's memory limit of 200 MiB")
	}
}
