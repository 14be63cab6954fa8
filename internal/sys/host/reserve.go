package host

import (
	"context"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// reserveStep is what Reserve takes between two looks at the memory that is left, which other ranks are taking too.
const reserveStep = 4 << 20

// Reserve gives parts of mappings their pages now, on the caller's NUMA node. It fails if that would use up
// the machine's memory or the cgroup's. The kernel would not refuse: it would kill some process, with no message.
func Reserve(ctx context.Context, parts ...[]byte) error {
	left, allowed := 0, 0
	for _, part := range parts {
		left += len(part)
	}
	for _, part := range parts {
		for step := range slices.Chunk(part, reserveStep) {
			err := ctx.Err()
			if err == nil && allowed < len(step) {
				allowed, err = reserveStep, CheckMemory(int64(left))
			}
			if err == nil {
				err = sys.Populate(step)
			}
			if err != nil {
				return fmt.Errorf("reserving %d bytes: %w", left, err)
			}
			left, allowed = left-len(step), allowed-len(step)
		}
	}
	return nil
}

// CheckMemory returns an error that names the limit, if this process cannot safely take so many more bytes.
func CheckMemory(bytes int64) error {
	available, limit := memoryAvailable()
	switch {
	case bytes <= available:
		return nil
	case limit == "":
		return fmt.Errorf("this machine has %d MiB available; allocate less, close communicators that are no longer used, or free some memory", available>>20)
	}
	return fmt.Errorf("%s leaves %d MiB available; allocate less, close communicators that are no longer used, or raise that limit", limit, available>>20)
}
