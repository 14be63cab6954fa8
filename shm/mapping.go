package shm

import (
	"context"
	"fmt"
	"os"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// Map maps size bytes of a memfd, or all if size is -1, and reserves the pages of the caller's own part,
// so that a lack of memory is an error here and not a kill later. It closes fd.
func Map(ctx context.Context, fd sys.FD, size, ownOffset, ownLength int) (mmap.MMap, error) {
	file := os.NewFile(uintptr(fd), "memfd")
	defer file.Close()
	memory, err := mmap.MapRegion(file, size, mmap.RDWR, 0, 0)
	if err != nil {
		return nil, mappingError(size, err)
	}
	if err := host.Reserve(ctx, memory[ownOffset:][:ownLength]); err != nil {
		_ = memory.Unmap() // the first error says more
		return nil, err
	}
	return memory, nil
}

// MapPrivate maps zeroed memory that no other process sees. Unlike make, it can fail without ending the process.
func MapPrivate(size int) (mmap.MMap, error) {
	if sys.Supported() != nil { // a world of one rank needs no mappings, and WebAssembly has none
		return make([]byte, size), nil
	}
	memory, err := mmap.MapRegion(nil, size, mmap.COPY, mmap.ANON, 0)
	if err != nil {
		return nil, mappingError(size, err)
	}
	return memory, nil
}

// Unmap releases memory from Map or MapPrivate.
func Unmap(memory mmap.MMap) error {
	if sys.Supported() != nil {
		return nil
	}
	return memory.Unmap()
}

func mappingError(size int, err error) error {
	return fmt.Errorf("mapping %d bytes: %w; ask for less, or raise `ulimit -v` or vm.max_map_count", size, err)
}
