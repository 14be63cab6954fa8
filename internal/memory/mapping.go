package memory

import (
	"os"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/shm"
)

// checkRoom fails if the node lacks the memory for the given number of copies of n elements, so that a call fails before
// it has taken most of the memory. The complaint is a format string for the size in MiB.
func checkRoom(path *setup.Path, t kernel.Type, n, copies int, complaint string) error {
	if err := call.CheckCount(n, t, len(path.NodeRanks)); err != nil {
		return fault.New(fault.Invalid, path.Rank, "%w", err)
	}
	need := int64(n*t.Size()) * int64(copies)
	if err := host.CheckMemory(need); err != nil {
		return fault.New(fault.System, path.Rank, complaint+", and %w", need>>20, err)
	}
	return nil
}

func wholePages(bytes int) int { return (bytes + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// mapShared maps a memfd, which it closes, and reserves this rank's part.
func mapShared(w *step.Work, fd sys.FD, size, ownOffset, ownLength int) (mmap.MMap, error) {
	w.IsBusy.Store(true) // reserving can take long
	defer w.IsBusy.Store(false)
	return shm.Map(w, fd, size, ownOffset, ownLength)
}

// mapPrivate maps and reserves memory that no other rank sees.
func mapPrivate(w *step.Work, size int) (mmap.MMap, error) {
	w.IsBusy.Store(true)
	defer w.IsBusy.Store(false)
	mapping, err := shm.MapPrivate(size)
	if err != nil {
		return nil, err
	}
	return mapping, host.Reserve(w, mapping)
}

// keepIf returns data, which lies in mapping, if the call has succeeded. Otherwise it unmaps mapping and returns nil.
func keepIf(hasSucceeded bool, data []byte, mapping mmap.MMap) []byte {
	switch {
	case hasSucceeded && len(data) == 0:
		return []byte{}
	case hasSucceeded:
		return data
	case mapping != nil:
		_ = shm.Unmap(mapping) // the call's error says more
	}
	return nil
}
