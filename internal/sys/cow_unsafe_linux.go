package sys

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A CopyOnWrite is a private mapping of a part of a memfd, kept ready to take the place of a
// shared mapping of that part. Until then it takes no memory, and needs no descriptor.
type CopyOnWrite struct {
	start  unsafe.Pointer // nil once it has been moved or unmapped
	length uintptr
}

// MapCopyOnWrite maps whole pages of a memfd.
func MapCopyOnWrite(fd FD, offset, length int) (*CopyOnWrite, error) {
	start, err := unix.MmapPtr(int(fd), int64(offset), nil, uintptr(length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	return &CopyOnWrite{start, uintptr(length)}, nil
}

// Replace moves the mapping over the shared one, unless it has done so before. It then copies
// the pages of used, a part of shared, so that no other process can change those. The
// contents stay the same throughout, even for a thread that writes to them meanwhile.
func (c *CopyOnWrite) Replace(shared, used []byte) error {
	base := unsafe.Pointer(unsafe.SliceData(shared))
	if c.start != nil {
		if _, err := unix.MremapPtr(c.start, c.length, base, c.length, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED); err != nil {
			return os.NewSyscallError("mremap", err)
		}
		c.start = nil
	}
	page, first := uintptr(os.Getpagesize()), uintptr(unsafe.Pointer(unsafe.SliceData(used)))-uintptr(base)
	for at := first &^ (page - 1); at < first+uintptr(len(used)); at += page {
		atomic.AddUint32((*uint32)(unsafe.Add(base, at)), 0) // a write that changes nothing
	}
	return nil
}

// Unmap releases a mapping that Replace has not used. A nil CopyOnWrite has none.
func (c *CopyOnWrite) Unmap() {
	if c != nil && c.start != nil {
		_ = unix.MunmapPtr(c.start, c.length) // it fails only for what is not a mapping
		c.start = nil
	}
}
