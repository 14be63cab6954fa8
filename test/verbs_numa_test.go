//go:build system && linux

package test

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/shm"
)

// ownPartOfSegment finds this rank's pages in the world's segment, on a node too small for groups.
func ownPartOfSegment(c *hier.Comm) (start uintptr, length int, err error) {
	maps, err := os.ReadFile("/proc/self/maps")
	found := regexp.MustCompile(`(?m)^(\w+)-(\w+) .*memfd:hiercoll-segment`).FindStringSubmatch(string(maps))
	if found == nil {
		return 0, 0, fmt.Errorf("no segment is mapped (%w):\n%s", err, maps)
	}
	from, _ := strconv.ParseUint(found[1], 16, 64)
	to, _ := strconv.ParseUint(found[2], 16, 64)
	size, offset, length := shm.Extent(plan.NewLayout(make([]plan.Member, c.Size()), &config.Defaults().Values), c.Rank())
	if size != int(to-from) {
		return 0, 0, fmt.Errorf("the segment has %d bytes, not %d", to-from, size)
	}
	return uintptr(from) + uintptr(offset), length, nil
}

var placedRank = guestRank("numa", func(ctx context.Context, c *hier.Comm, _ []string) error {
	shared, err := hier.Alloc[int32](ctx, c, 1<<19)
	if err != nil {
		return err
	}
	// Other ranks touch this rank's pages first, which must not decide where they lie.
	if err := hier.Allreduce(ctx, c, shared, shared, hier.Sum); err != nil {
		return err
	}
	inPlace := c.Stats().Last.Alloc
	if err := checkedCall(ctx, c, call.Allreduce, 2<<20); err != nil {
		return err
	}
	start, length, err := ownPartOfSegment(c)
	if err != nil {
		return err
	}
	var nodes []int
	for start, length := range map[uintptr]int{start: length, raw.Address(raw.Bytes(shared)): 4 * len(shared)} {
		counts, err := pagesByNUMANode(start, length)
		if err != nil {
			return err
		}
		for node := range counts {
			nodes = append(nodes, node)
		}
	}
	near, err := c.SplitType(ctx, hier.NUMA)
	if err != nil {
		return err
	}
	ranks := make([]int, near.Size())
	if err := hier.Allgather(ctx, near, ranks, []int{c.Rank()}); err != nil {
		return err
	}
	slices.Sort(nodes)
	fmt.Printf("rank %d: pages on %v, beside %v, in place %v, sent %d\n", c.Rank(), nodes, ranks, inPlace, c.Stats().BytesSent)
	return nil
})

// The guest has CPUs 0-1 on NUMA node 0 and 2-3 on node 1. Both settings last until it powers off.
func TestGuestPagesLieOnTheirRanksNUMANodeWithPtraceForbidden(t *testing.T) {
	needGuest(t)
	for name, value := range map[string]string{"yama/ptrace_scope": "3", "numa_balancing": "0"} {
		testkit.WriteFile(t, "/proc/sys/kernel/"+name, value)
	}
	output := testkit.MustRun(t, nil, append([]string{testkit.Build(t, "cmd/hiercoll"), "run", "-n", "4"}, placedRank...)...)
	for rank := range 4 {
		node := rank / 2
		testkit.Contains(t, output, fmt.Sprintf("rank %d: pages on [%d %[2]d], beside [%d %d], in place true, sent 0\n", rank, node, 2*node, 2*node+1))
	}
}
