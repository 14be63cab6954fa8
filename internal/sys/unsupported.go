//go:build !linux

package sys

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
)

var errUnsupported = fmt.Errorf(
	"a job of several ranks needs Linux's memfds and futexes, which %s lacks: run it on Linux, or as one rank", runtime.GOOS)

// Supported says why only a world of one rank can run here.
func Supported() error { return errUnsupported }

// In such a world only goroutines wait for each other, and they do so by looking again after a nap.

const longestNap = time.Millisecond

func Nap(length time.Duration)                                  { time.Sleep(min(length, longestNap)) }
func FutexWait(_ *atomic.Uint32, _ uint32, limit time.Duration) { Nap(limit) }
func Poll(_ []PollFD, limit time.Duration)                      { Nap(limit) }
func Park(_ []PollFD, limit time.Duration)                      { Nap(limit) }
func Yield()                                                    { runtime.Gosched() }
func NewEvent() (FD, error)                                     { return NoFD, nil }
func Populate([]byte) error                                     { return nil }
func MakeReadOnly([]byte) error                                 { return nil }

// Nor has its one rank another to lock out of a file.

func TryLock(*os.File) (bool, error) { return true, nil }
func Unlock(*os.File) error          { return nil }

// NonBlocking is O_NONBLOCK, where FIFOs need it.
const NonBlocking = 0

// The rest mirrors the Linux files.

func (FD) RoundTrip() time.Duration                      { return 0 }
func (FD) Close()                                        {}
func (FD) Signal()                                       {}
func (FD) Drain()                                        {}
func (FD) Send([]byte) (int, error)                      { return 0, errUnsupported }
func (FD) Recv([]byte) (int, error)                      { return 0, errUnsupported }
func (FD) SetCongestionControl(string) error             { return errUnsupported }
func FutexWake(*atomic.Uint32)                           {}
func Detach(*net.TCPConn) (FD, error)                    { return NoFD, errUnsupported }
func SetUserTimeout(*net.TCPConn, time.Duration) error   { return errUnsupported }
func AcceptIPv4Too(syscall.RawConn) error                { return errUnsupported }
func SendFDs(*net.UnixConn, ...FD) error                 { return errUnsupported }
func CheckPeerUser(*net.UnixConn) error                  { return errUnsupported }
func LimitSegments(syscall.RawConn) error                { return nil }
func RecvFDs(*net.UnixConn) ([]FD, error)                { return nil, errUnsupported }
func NewMemfd(string, int) (FD, error)                   { return NoFD, errUnsupported }
func (FD) Hold() error                                   { return errUnsupported }
func (FD) LetGo() (bool, error)                          { return false, errUnsupported }
func SendNow(syscall.Conn, []byte) (int, error)          { return 0, errUnsupported }
func OwnPidfd() (FD, error)                              { return NoFD, errUnsupported }
func OnExit(FD, func()) func()                           { return func() {} }
func Affinity() ([]int, error)                           { return nil, errUnsupported }
func SetAffinity([]int) error                            { return errUnsupported }
func OpenFileLimit() uint64                              { return 0 }
func ChildAttributes() *syscall.SysProcAttr              { return nil }
func DetachedAttributes() *syscall.SysProcAttr           { return nil }
func IgnoreTerminalStops()                               {}
func SignalGroup(int, syscall.Signal)                    {}
func (FD) Dup() (FD, error)                              { return NoFD, errUnsupported }
func PeerHasClosed(syscall.Conn) bool                    { return false }
func ClaimName(string) (FD, error)                       { return NoFD, errUnsupported }
func ReservePort(netip.Addr, uint16) (FD, uint16, error) { return NoFD, 0, errUnsupported }
func (FD) CloseWrite()                                   {}
func (FD) Undelivered() (int, bool)                      { return 0, true }
func Unread(*os.File) (int, error)                       { return 0, errUnsupported }
func IsOwnFile(os.FileInfo) bool                         { return false }
func LookUpInterface(string) (int, netip.Addr)           { return 0, netip.Addr{} }

type CopyOnWrite struct{}

func MapCopyOnWrite(FD, int, int) (*CopyOnWrite, error) { return nil, errUnsupported }
func (*CopyOnWrite) Replace(_, _ []byte) error          { return errUnsupported }
func (*CopyOnWrite) Unmap()                             {}

const TerminalStop, Suspend, Continue = syscall.Signal(-1), syscall.Signal(-2), syscall.Signal(-3)

var Relayed []os.Signal

func IsStopped(int) bool            { return false }
func GroupExists(int) bool          { return false }
func SuspendSelf()                  {}
func Ancestors(func([]string) bool) {}

func JoinMulticast(netip.AddrPort, netip.Addr, bool, int) (FD, int, error) {
	return NoFD, 0, errUnsupported
}
func (FD) SetUDPSegment(int) error             { return errUnsupported }
func (FD) SendTo([]byte, netip.AddrPort) error { return errUnsupported }
