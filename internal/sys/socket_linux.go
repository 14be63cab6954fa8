package sys

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// maxPassedFDs bounds the descriptors in one message.
const maxPassedFDs = 16

// Close closes fd, unless it is NoFD.
func (fd FD) Close() {
	if fd >= 0 {
		_ = unix.Close(int(fd))
	}
}

func transferred(n uintptr, errno unix.Errno) (int, error) {
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	}
	return int(n), nil
}

func control(conn syscall.Conn, use func(fd int) error) error {
	rawConn, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = rawConn.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return errors.Join(err, useErr)
}

// SendNow writes what a connection takes at once, which may be nothing.
func SendNow(conn syscall.Conn, data []byte) (n int, err error) {
	err = control(conn, func(fd int) (err error) {
		n, err = FD(fd).Send(data)
		return err
	})
	return n, err
}

// PeerHasClosed reports whether the other end of a TCP connection was closed in order. The end of the data
// does not show that: a reset or a timeout looks the same to a reader, once a writer has been given its error.
func PeerHasClosed(conn syscall.Conn) (closed bool) {
	_ = control(conn, func(fd int) error { // if the state is not known, neither is the answer
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		closed = err == nil && info.State == unix.BPF_TCP_CLOSE_WAIT
		return nil
	})
	return closed
}

// Detach takes a connection away from Go's poller: it closes conn and returns
// its socket.
func Detach(conn *net.TCPConn) (FD, error) {
	defer conn.Close()
	detached := int(NoFD)
	err := control(conn, func(fd int) (err error) {
		detached, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	return FD(detached), err
}

// SetCongestionControl picks a TCP socket's congestion control algorithm.
func (fd FD) SetCongestionControl(name string) error {
	return unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
}

// RoundTrip is the shortest that the kernel has seen on a TCP socket, or 0 if it does not say.
func (fd FD) RoundTrip() time.Duration {
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || info.Min_rtt == math.MaxUint32 {
		return 0
	}
	return time.Duration(info.Min_rtt) * time.Microsecond
}

// AcceptIPv4Too makes an IPv6 socket that is not yet bound serve both families.
func AcceptIPv4Too(socket syscall.RawConn) (err error) {
	controlErr := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) })
	return errors.Join(controlErr, err)
}

// SetUserTimeout fails a connection whose data or keepalives go unanswered for limit.
func SetUserTimeout(conn *net.TCPConn, limit time.Duration) error {
	return control(conn, func(fd int) error {
		return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(limit.Milliseconds()))
	})
}

// SendFDs passes descriptors to the other end of conn, which must belong to this user.
func SendFDs(conn *net.UnixConn, fds ...FD) (err error) {
	if err := CheckPeerUser(conn); err != nil {
		return err
	}
	var rights []byte
	if len(fds) > 0 {
		numbers := make([]int, len(fds))
		for i, fd := range fds {
			numbers[i] = int(fd)
		}
		rights = unix.UnixRights(numbers...)
	}
	_, _, err = conn.WriteMsgUnix([]byte{0}, rights, nil)
	return err
}

// RecvFDs receives the descriptors of one SendFDs.
func RecvFDs(conn *net.UnixConn) ([]FD, error) {
	oob := make([]byte, unix.CmsgSpace(4*maxPassedFDs))
	n, oobn, flags, _, err := conn.ReadMsgUnix(make([]byte, 1), oob)
	if err != nil {
		return nil, err
	}
	if n == 0 {
		return nil, io.EOF
	}
	messages, err := unix.ParseSocketControlMessage(oob[:oobn])
	var fds []FD
	for _, message := range messages {
		numbers, _ := unix.ParseUnixRights(&message) // other kinds of message carry none
		for _, number := range numbers {
			fds = append(fds, FD(number))
		}
	}
	if flags&unix.MSG_CTRUNC != 0 { // the kernel drops what does not fit under the limit on open files
		CloseAll(fds)
		return nil, os.NewSyscallError("recvmsg", unix.EMFILE)
	}
	return fds, err
}

// CheckPeerUser fails unless the process at the other end is this user's.
func CheckPeerUser(conn *net.UnixConn) error {
	return control(conn, func(fd int) error {
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil && int(peer.Uid) != os.Geteuid() {
			return fmt.Errorf("the other process belongs to user %d, this one to user %d", peer.Uid, os.Geteuid())
		}
		return err
	})
}

// LimitSegments keeps a TCP socket that is not yet connected to packets that any network carries, in both directions.
func LimitSegments(socket syscall.RawConn) error {
	const leastMTU, headers = 1280, 60
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, leastMTU-headers) // on a sound network it makes no difference
	})
}

// ReservePort binds a TCP port, or any free one for 0, and does not listen, so that the kernel refuses every connection to it.
func ReservePort(ip netip.Addr, port uint16) (_ FD, bound uint16, err error) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: ip.As16(), Port: int(port)})
	if ip.Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: int(port)}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return NoFD, 0, os.NewSyscallError("socket", err)
	}
	// SO_REUSEADDR gets past an earlier listener's connections in TIME_WAIT. Left on, it would let another socket listen here.
	if port != 0 {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) // without it, such a port only counts as taken
	}
	if err = unix.Bind(fd, address); err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 0)
	}
	if err == nil {
		address, err = unix.Getsockname(fd)
	}
	if err != nil {
		FD(fd).Close()
		return NoFD, 0, os.NewSyscallError("bind", err)
	}
	if ip.Is4() {
		return FD(fd), uint16(address.(*unix.SockaddrInet4).Port), nil
	}
	return FD(fd), uint16(address.(*unix.SockaddrInet6).Port), nil
}

// ClaimName binds an abstract Unix socket that takes no connections. It fails with EADDRINUSE while another has the name.
func ClaimName(name string) (FD, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return NoFD, os.NewSyscallError("socket", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		FD(fd).Close()
		return NoFD, os.NewSyscallError("bind", err)
	}
	return FD(fd), nil
}

// CloseWrite ends the data of a socket, even if a forked child holds it too.
func (fd FD) CloseWrite() { _ = unix.Shutdown(int(fd), unix.SHUT_WR) } // it fails only once the connection has ended

// Undelivered counts the bytes of a TCP socket, after CloseWrite, that the other host has not acknowledged.
// IsBroken says that the connection has ended, so that they never will be.
func (fd FD) Undelivered() (bytes int, isBroken bool) {
	queued, _ := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) // it fails only on a listener
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	return max(0, queued-1), err != nil || info.State == unix.BPF_TCP_CLOSE // the FIN counts as a byte
}

// Unread counts the bytes that wait in a pipe.
func Unread(pipe *os.File) (bytes int, err error) {
	err = control(pipe, func(fd int) (err error) {
		bytes, err = unix.IoctlGetInt(fd, unix.TIOCINQ)
		return err
	})
	return bytes, err
}
