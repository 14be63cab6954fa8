//go:build system

package test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// memoryOfAll is the KiB that all ranks use together.
func memoryOfAll(ctx context.Context, c *hier.Comm) (int, error) {
	debug.FreeOSMemory()
	err := hier.Barrier(ctx, c)
	all, sumErr := hier.AllreduceValue(ctx, c, kibibytes("smaps_rollup", "Pss_Anon")+sharedKibibytes(), hier.Sum)
	return all, errors.Join(err, sumErr)
}

// sharedKibibytes is this process's share of the memfds that it maps, whether or not it has touched their pages.
func sharedKibibytes() int {
	sharers, _ := strconv.Atoi(os.Getenv("HIER_SIZE"))
	used := map[uint64]int{}
	mapped, _ := filepath.Glob("/proc/self/map_files/*")
	for _, path := range mapped {
		var stat syscall.Stat_t
		if name, _ := os.Readlink(path); strings.Contains(name, "memfd:hiercoll") && syscall.Stat(path, &stat) == nil {
			if used[stat.Ino] = int(stat.Blocks) / 2 / sharers; strings.Contains(name, "ring") {
				used[stat.Ino] = int(stat.Blocks) / 2 / 2
			}
		}
	}
	total := 0
	for _, share := range used {
		total += share
	}
	return max(total, kibibytes("smaps_rollup", "Pss_Shmem")) // only root may follow those links
}

var hoardingRank = asRank("hoarding", func(ctx context.Context, c *hier.Comm, args []string) error {
	count, _ := strconv.Atoi(args[1])
	limit, _ := strconv.Atoi(args[2])
	before, err := memoryOfAll(ctx, c)
	for i := 0; i < count && err == nil; i++ {
		if args[0] == "Alloc" {
			var buffer []byte
			buffer, err = hier.Alloc[byte](ctx, c, 80)
			defer hier.Free(buffer) //nolint:errcheck // what is left shows
			continue
		}
		dup, dupErr := c.Dup(ctx)
		values, other := make([]float32, 250), 1-c.Rank()
		err = errors.Join(dupErr, hier.Allreduce(ctx, dup, values, values, hier.Sum))
		if args[0] == "Dup and Send" {
			err = errors.Join(err, hier.SendRecv(ctx, dup, values[:100], other, values[100:200], other, 0))
		}
	}
	after, sumErr := memoryOfAll(ctx, c)
	each := (after - before) / count
	if fmt.Printf("each %s takes %d KiB on all ranks together\n", args[0], each); each > limit {
		return errors.New("that is too much")
	}
	return errors.Join(err, sumErr)
})

func TestSmallThingsTakeLittleMemory(t *testing.T) {
	succeed(t, "2", nil, hoardingRank, "Dup", "100", "1023")
	succeed(t, "2", nil, hoardingRank, "Dup and Send", "50", "1023")
	succeed(t, "2", nil, hoardingRank, "Alloc", "500", strconv.Itoa(8*os.Getpagesize()>>10))
}

var exchangingRank = asRank("exchanging", func(ctx context.Context, c *hier.Comm, args []string) (err error) {
	const block = 4 << 10
	dst, src, counts := make([]byte, c.Size()*block), make([]byte, c.Size()*block), slices.Repeat([]int{block}, c.Size())
	for i := 0; i < 10 && err == nil; i++ {
		switch args[0] {
		case "Alltoall":
			err = hier.Alltoall(ctx, c, dst, src)
		case "AlltoallV":
			err = hier.AlltoallV(ctx, c, dst, counts, src, counts)
		default:
			for distance := 1; distance < c.Size() && err == nil && i == 0; distance++ {
				err = hier.SendRecv(ctx, c, dst[:block], (c.Rank()+c.Size()-distance)%c.Size(), src[:block], (c.Rank()+distance)%c.Size(), 0)
			}
		}
	}
	memory, sumErr := memoryOfAll(ctx, c)
	files, _ := os.ReadDir("/proc/self/fd")
	fmt.Printf("memory: %d\ndescriptors: %d\n", memory, len(files))
	return errors.Join(err, sumErr, hier.Barrier(ctx, c))
})

func TestVaryingCountsNeedNoMoreMemoryThanEqualOnes(t *testing.T) {
	memory := map[string]int{}
	for _, name := range []string{"Alltoall", "AlltoallV", "SendRecv"} {
		ranks := testkit.StartRanks(t, strconv.Itoa(*growthRanks), nil, append(slices.Clip(exchangingRank), name)...)
		if ranks.Ends(0); t.Failed() {
			return
		}
		memory[name], _ = strconv.Atoi(field(ranks[0].Output(), "memory"))
		t.Logf("%s: %d MiB in all, and %s descriptors on rank 0", name, memory[name]>>10, field(ranks[0].Output(), "descriptors"))
	}
	if memory["AlltoallV"] > 2*memory["Alltoall"] || memory["SendRecv"] > 3*memory["Alltoall"] {
		t.Errorf("in KiB: %v", memory)
	}
}

var growthRanks = flag.Int("growth.ranks", 64, "the ranks of the test of Alltoall's memory")
