package shm

import (
	"fmt"
	"os"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// Map maps size bytes of a memfd and reserves the pages of the caller's own part,
// so that a lack of memory is an error here and not a signal later. It closes fd.
func Map(fd sys.FD, size, ownOffset, ownLength int) (mmap.MMap, error) {
	file := os.NewFile(uintptr(fd), "memfd")
	defer file.Close()
	if err := sys.Reserve(file, ownOffset, ownLength); err != nil {
		return nil, fmt.Errorf("reserving %d bytes of shared memory: %w; free some memory, or set HIER_SHM=off", ownLength, err)
	}
	memory, err := mmap.MapRegion(file, size, mmap.RDWR, 0, 0)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes of shared memory: %w; raise `ulimit -v` or vm.max_map_count, "+
			"or set HIER_SHM=off", size, err)
	}
	return memory, nil
}
