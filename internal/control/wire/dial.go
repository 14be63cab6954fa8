package wire

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"time"
)

const (
	// connectTimeout is for the kernel's handshake, which a stopped process completes too.
	connectTimeout = 20 * time.Second
	// A server under a flood drops connections unanswered; Dial tries so often.
	maxAttempts = 40
)

func network(address string) string {
	if strings.HasPrefix(address, "@") || strings.HasPrefix(address, "/") {
		return "unix"
	}
	return "tcp"
}

// Dial connects to a TCP or Unix address, proves key, and delivers request.
func Dial(ctx context.Context, address string, key Key, request any) (net.Conn, error) {
	for attempt := 1; ; attempt++ {
		conn, err := dialOnce(ctx, address, key, request)
		if err == nil || !wasDropped(err) || attempt == maxAttempts {
			return conn, err
		}
		if err := Sleep(ctx, time.Duration(attempt)*time.Millisecond); err != nil {
			return nil, err
		}
	}
}

// HungUp reports whether the peer's end of a connection was closed. Which error shows that depends on timing.
func HungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func wasDropped(err error) bool { return HungUp(err) || errors.Is(err, syscall.EAGAIN) }

func dialOnce(ctx context.Context, address string, key Key, request any) (net.Conn, error) {
	dialer := net.Dialer{Timeout: connectTimeout}
	dialer.SetMultipathTCP(false)
	conn, err := dialer.DialContext(ctx, network(address), address)
	if err != nil {
		return nil, err
	}
	if err := Within(ctx, conn, func() error { return introduce(conn, key, request) }); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// Within runs talk, and closes conn under it if ctx ends first.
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
