package sys

import (
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The shared forms of the futex operations, which work across processes.
const (
	futexWait = 0
	futexWake = 1
)

// FutexWait sleeps while word holds value, for limit at most. It may return
// early, on a signal for one, so callers look again at what they wait for.
func FutexWait(word *atomic.Uint32, value uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	if limit <= Doze {
		_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(value), uintptr(unsafe.Pointer(&timeout)), 0, 0)
	} else {
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(value), uintptr(unsafe.Pointer(&timeout)), 0, 0)
	}
}

// FutexWake wakes the thread that sleeps on word.
func FutexWake(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, 1, 0, 0, 0)
}

// Yield offers the processor to another thread.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// Poll sleeps until one of fds is ready, for limit at most. It may return early.
func Poll(fds []PollFD, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	first := unsafe.Pointer(unsafe.SliceData(fds))
	if limit <= Doze {
		_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(first), uintptr(len(fds)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	} else {
		_, _, _ = unix.Syscall6(unix.SYS_PPOLL, uintptr(first), uintptr(len(fds)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	}
}

// Nap sleeps for less than the millisecond that time.Sleep takes at least.
func Nap(length time.Duration) {
	_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(length))), nil) // a signal only ends it early
}

// NewEvent returns an eventfd.
func NewEvent() (FD, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return NoFD, os.NewSyscallError("eventfd", err)
	}
	return FD(fd), nil
}

// Signal makes an eventfd readable.
func (fd FD) Signal() {
	one := uint64(1)
	_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&one)), 8)
}

// Drain makes an eventfd unreadable again.
func (fd FD) Drain() {
	var count uint64
	_, _, _ = unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(&count)), 8)
}

// Send writes what a socket takes at once, which may be nothing.
func (fd FD) Send(data []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))),
		uintptr(len(data)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return transferred(n, errno)
}

// Recv reads what a socket holds, which may be nothing. A closed socket gives io.EOF.
func (fd FD) Recv(into []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(into))),
		uintptr(len(into)), unix.MSG_DONTWAIT, 0, 0)
	return transferred(n, errno)
}
