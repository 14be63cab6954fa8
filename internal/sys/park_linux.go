package sys

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Park is Poll through Go's poller. It costs more, but leaves the thread to other
// goroutines at once; one that sleeps in a system call keeps it for up to 20 ms.
func Park(fds []PollFD, limit time.Duration) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		Poll(fds, limit)
		return
	}
	err = unix.SetNonblock(set, true)
	file := os.NewFile(uintptr(set), "epoll")
	defer file.Close()
	wanted := map[FD]int16{}
	for _, fd := range fds {
		wanted[fd.FD] |= fd.Events
	}
	for fd, events := range wanted {
		if err == nil { // poll and epoll number their events alike
			err = unix.EpollCtl(set, unix.EPOLL_CTL_ADD, int(fd), &unix.EpollEvent{Events: uint32(events)})
		}
	}
	conn, connErr := file.SyscallConn()
	if err != nil || connErr != nil || file.SetReadDeadline(time.Now().Add(limit)) != nil {
		Poll(fds, limit)
		return
	}
	_ = conn.Read(func(uintptr) bool { // the only error is the deadline
		ready, _ := unix.EpollWait(set, make([]unix.EpollEvent, 1), 0)
		return ready != 0
	})
}

// Dup returns another descriptor of the same file.
func (fd FD) Dup() (FD, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return NoFD, os.NewSyscallError("fcntl", err)
	}
	return FD(dup), nil
}
