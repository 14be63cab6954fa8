// Package sys holds the Linux system calls that hiercoll needs. On other
// systems it compiles, and Supported says why nothing can run.
package sys

import "time"

// Doze is the longest sleep that Go's runtime is not told of. Telling it wakes its
// monitor thread, which on a busy core doubles the time of a small collective. To
// the runtime a doze is a moment of computing, and a signal to preempt it ends it.
const Doze = 5 * time.Millisecond

// FD is a bare file descriptor. Unlike an os.File it is unknown to Go's poller,
// which would otherwise wake a thread for every event on it.
type FD int32

// NoFD is the absent descriptor.
const NoFD FD = -1

// PollFD is the kernel's struct pollfd.
type PollFD struct {
	FD              FD
	Events, Revents int16
}

// Events of a PollFD.
const (
	Readable int16 = 0x1
	Writable int16 = 0x4
)

// CloseAll closes every descriptor in fds.
func CloseAll(fds []FD) {
	for _, fd := range fds {
		fd.Close()
	}
}
