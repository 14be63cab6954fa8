//go:build system && linux

package test

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// forkSleeper forks as a C program does. The child sleeps for two minutes and exits, and runs no other Go code.
//
//go:norace
func forkSleeper() (pid int, err error) {
	nap := &syscall.Timespec{Sec: 120}
	child, _, errno := syscall.RawSyscall6(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0, 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	if child == 0 {
		_, _, _ = syscall.RawSyscall(syscall.SYS_NANOSLEEP, uintptr(unsafe.Pointer(nap)), 0, 0)
		_, _, _ = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return int(child), nil
}

// pagesByNUMANode counts where the pages of a range of this process's addresses lie.
func pagesByNUMANode(start uintptr, length int) (map[int]int, error) {
	// The kernel tells only of pages that this process has touched. Reading moves none.
	memory, err := os.Open("/proc/self/mem")
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	if _, err := memory.ReadAt(make([]byte, length), int64(start)); err != nil {
		return nil, err
	}
	var pages []uintptr
	for offset := 0; offset < length; offset += os.Getpagesize() {
		pages = append(pages, start+uintptr(offset))
	}
	nodes := make([]int32, len(pages))
	if _, _, errno := unix.Syscall6(unix.SYS_MOVE_PAGES, 0, uintptr(len(pages)), uintptr(unsafe.Pointer(&pages[0])), 0, uintptr(unsafe.Pointer(&nodes[0])), 0); errno != 0 {
		return nil, errno
	}
	counts := map[int]int{}
	for _, node := range nodes {
		counts[int(node)]++
	}
	return counts, nil
}
