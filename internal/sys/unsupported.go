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
	"hiercoll needs Linux's memfds and futexes, which %s lacks: run the program on Linux", runtime.GOOS)

// Supported says why hiercoll cannot run here.
func Supported() error { return errUnsupported }

// The rest mirrors the Linux files. Nothing calls it once Supported has failed.

func (FD) RoundTrip() time.Duration                      { return 0 }
func (FD) Close()                                        {}
func (FD) Signal()                                       {}
func (FD) Drain()                                        {}
func (FD) Send([]byte) (int, error)                      { return 0, errUnsupported }
func (FD) Recv([]byte) (int, error)                      { return 0, errUnsupported }
func (FD) SetCongestionControl(string) error             { return errUnsupported }
func FutexWait(*atomic.Uint32, uint32, time.Duration)    {}
func FutexWake(*atomic.Uint32)                           {}
func Yield()                                             {}
func Poll([]PollFD, time.Duration)                       {}
func NewEvent() (FD, error)                              { return NoFD, errUnsupported }
func Detach(*net.TCPConn) (FD, error)                    { return NoFD, errUnsupported }
func SetUserTimeout(*net.TCPConn, time.Duration) error   { return errUnsupported }
func AcceptIPv4Too(syscall.RawConn) error                { return errUnsupported }
func SendFDs(*net.UnixConn, ...FD) error                 { return errUnsupported }
func CheckPeerUser(*net.UnixConn) error                  { return errUnsupported }
func LimitSegments(syscall.RawConn) error                { return nil }
func RecvFDs(*net.UnixConn) ([]FD, error)                { return nil, errUnsupported }
func NewMemfd(string, int) (FD, error)                   { return NoFD, errUnsupported }
func Populate([]byte) error                              { return errUnsupported }
func TryLock(*os.File) (bool, error)                     { return false, errUnsupported }
func (FD) Hold() error                                   { return errUnsupported }
func (FD) LetGo() (bool, error)                          { return false, errUnsupported }
func Nap(time.Duration)                                  {}
func Unlock(*os.File) error                              { return errUnsupported }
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
func Park([]PollFD, time.Duration)                       {}
func (FD) Dup() (FD, error)                              { return NoFD, errUnsupported }
func PeerHasClosed(syscall.Conn) bool                    { return false }
func ClaimName(string) (FD, error)                       { return NoFD, errUnsupported }
func ReservePort(netip.Addr, uint16) (FD, uint16, error) { return NoFD, 0, errUnsupported }
func (FD) CloseWrite()                                   {}
func (FD) Undelivered() (int, bool)                      { return 0, true }
func Unread(*os.File) (int, error)                       { return 0, errUnsupported }
func IsOwnFile(os.FileInfo) bool                         { return false }
func LookUpInterface(string) (int, netip.Addr)           { return 0, netip.Addr{} }
func MakeReadOnly([]byte) error                          { return errUnsupported }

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
