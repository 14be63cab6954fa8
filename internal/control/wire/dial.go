package wire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// SilentAfter is how long a watched host may leave a keepalive unanswered.
	// The host's kernel answers keepalives, even for a stopped process.
	SilentAfter = 15 * time.Second
	// Patient is the WatchHost limit for a connection that must survive any outage. By default the kernel gives up after 15 minutes.
	Patient = 7 * 24 * time.Hour
	// connectTimeout allows for two lost SYNs. After that, a fresh dial finds a recovered host sooner than the kernel's backoff would.
	connectTimeout = 3500 * time.Millisecond
	// Keepalives also reveal that the peer has reset a Patient connection. There may be thousands of those, so their interval is longer.
	keepAliveInterval, patientInterval = 2 * time.Second, 5 * time.Second
	// maxAttempts is how many times Dial tries a server that hangs up, as a flooded server does.
	maxAttempts = 40
)

func network(address string) string {
	if strings.HasPrefix(address, "@") || strings.HasPrefix(address, "/") {
		return "unix"
	}
	return "tcp"
}

// A Dialer opens connections. Its zero value is for control messages, and outlasts an outage.
type Dialer struct {
	// IsForData allows packets as large as the interface does. Otherwise they are small,
	// so that where a switch drops jumbo frames the ranks can still start, and say what is wrong.
	IsForData bool
	// Silence, if set, is the limit for WatchHost.
	Silence time.Duration
}

// Dial dials with the zero Dialer.
func Dial(ctx context.Context, address string, key Credential, request any) (net.Conn, error) {
	return Dialer{}.Dial(ctx, address, key, request)
}

// Dial connects to a TCP or Unix address, proves key, and delivers request. It waits for a stopped process as long as ctx lasts.
func (d Dialer) Dial(ctx context.Context, address string, key Credential, request any) (net.Conn, error) {
	for attempt := 1; ; attempt++ {
		conn, err := d.dialOnce(ctx, address, key, request)
		isQueueFull := errors.Is(err, syscall.EAGAIN) // a stopped process's listen queue stays full until it resumes
		if !isQueueFull && (!HungUp(err) || attempt >= maxAttempts) {
			return conn, err
		}
		if err := Sleep(ctx, time.Duration(min(attempt, maxAttempts))*time.Millisecond); err != nil {
			return nil, err
		}
	}
}

// HungUp reports whether the peer's end of a connection was closed. Which error shows that depends on timing.
func HungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// Connect opens a connection, which needs only the other host's kernel. It gives up after limit.
func Connect(ctx context.Context, address string, limit time.Duration) (net.Conn, error) {
	return connectWith(ctx, new(net.Dialer), address, limit)
}

func connectWith(ctx context.Context, dialer *net.Dialer, address string, limit time.Duration) (net.Conn, error) {
	limited, cancel := wait.WithTimeout(ctx, limit)
	defer cancel()
	dialer.SetMultipathTCP(false)
	conn, err := dialer.DialContext(limited, network(address), address)
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return nil, fmt.Errorf("dial %s: %w", address, syscall.ETIMEDOUT)
	}
	return conn, err
}

// WatchHost makes a TCP connection fail once the other host has not answered for limit.
// A peer that does not read triggers the same failure, so a connection for bulk data must use the limit Patient.
func WatchHost(conn net.Conn, limit time.Duration) error {
	tcp, isTCP := Socket(conn).(*net.TCPConn)
	if !isTCP {
		return nil
	}
	interval := min(keepAliveInterval, limit/4) // Go rounds it up to a second
	if limit == Patient {
		interval = patientInterval
	}
	return errors.Join(sys.SetUserTimeout(tcp, limit), tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * interval, Interval: interval}))
}

// Reset closes a connection with a TCP RST, because the peer would take a clean close for the end of this process.
func Reset(conn net.Conn) {
	if tcp, isTCP := Socket(conn).(*net.TCPConn); isTCP {
		_ = tcp.SetLinger(0) // it fails only on a closed connection
	}
	_ = conn.Close()
}

func (d Dialer) dialOnce(ctx context.Context, address string, key Credential, request any) (net.Conn, error) {
	var dialer net.Dialer
	if network(address) == "tcp" && !d.IsForData {
		dialer.Control = func(_, _ string, socket syscall.RawConn) error { return sys.LimitSegments(socket) }
	}
	conn, err := connectWith(ctx, &dialer, address, connectTimeout)
	if err != nil {
		return nil, err
	}
	var proven net.Conn
	if err = WatchHost(conn, cmp.Or(d.Silence, Patient)); err == nil {
		err = Within(ctx, conn, func() (err error) {
			proven, err = introduce(conn, key, request)
			return err
		})
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return proven, nil
}

// Within runs talk. If ctx ends first, it closes conn to interrupt talk, and returns the context's error.
func Within(ctx context.Context, conn io.Closer, talk func() error) error {
	closed := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = conn.Close()
		close(closed)
	})
	err := talk()
	if !stop() {
		<-closed // a second Close would not wait for this one, and the socket would outlive its owner
		return ctx.Err()
	}
	return err
}

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
