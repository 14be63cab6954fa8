package sys

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Populate gives the pages that hold part of a mapping their memory now. It changes no contents.
func Populate(part []byte) error {
	page, start := os.Getpagesize(), unsafe.Pointer(unsafe.SliceData(part))
	before := int(uintptr(start)) & (page - 1)
	pages := unsafe.Slice((*byte)(unsafe.Add(start, -before)), before+len(part))
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Madvise(pages, unix.MADV_POPULATE_WRITE)
	}
	if !errors.Is(err, unix.EINVAL) {
		return os.NewSyscallError("madvise", err)
	}
	for at := 0; at < len(pages); at += page { // Linux before 5.14 lacks that advice
		atomic.AddUint32((*uint32)(unsafe.Pointer(&pages[at])), 0)
	}
	return nil
}
