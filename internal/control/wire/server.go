package wire

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A connection has handshakeTimeout to prove its key. A rank that was stopped meanwhile dials again.
	handshakeTimeout = 10 * time.Second
	// maxUnproven bounds the connections that have not yet proved the key. A further connection evicts the oldest.
	maxUnproven = 256
	// When the process is out of descriptors, Accept fails even with no connection pending. The connection that
	// took the last descriptor may be a rank's, so it gets provingGrace to prove the key before it is evicted.
	provingGrace = 200 * time.Millisecond
)

// A Server passes the connections that prove a key to a handler. Other connections cost it a
// bounded number of descriptors for a bounded time, and hold up nothing.
type Server struct {
	listener net.Listener
	ctx      context.Context
	cancel   context.CancelFunc
	running  sync.WaitGroup

	refused         atomic.Int64
	sawOtherVersion atomic.Bool

	mu       sync.Mutex
	unproven []caller
}

type caller struct {
	net.Conn
	since time.Time
}

// Listen listens at a TCP or Unix address. Connections queue until Serve.
func Listen(address string) (*Server, error) {
	listener, err := listen(address)
	if err != nil {
		return nil, err
	}
	s := &Server{listener: listener}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s, nil
}

func listen(address string) (net.Listener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	if strings.HasPrefix(address, ":") { // left to itself, Go takes IPv4 alone on a host that lacks 127.0.0.1
		both := config
		both.Control = func(_, _ string, socket syscall.RawConn) error { return sys.AcceptIPv4Too(socket) }
		if listener, err := both.Listen(context.Background(), "tcp6", address); !errors.Is(err, syscall.EAFNOSUPPORT) {
			return listener, err
		}
	}
	return config.Listen(context.Background(), network(address), address)
}

// Addr is where s listens.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Refused counts the callers that did not share the key.
func (s *Server) Refused() int64 { return s.refused.Load() }

// SawOtherVersion reports whether a caller has had another protocol.
func (s *Server) SawOtherVersion() bool { return s.sawOtherVersion.Load() }

// Serve calls handle, in a goroutine of its own, for each connection that proves
// key. The handler owns the connection, and returns soon after its context ends.
// failed is told if this process cannot accept connections.
func Serve[Request any](s *Server, key Credential, handle func(context.Context, net.Conn, Request), failed func(error)) {
	s.running.Go(func() {
		for {
			conn, err := s.listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				if grace := s.graceOfOldest(); grace > 0 {
					_ = Sleep(s.ctx, grace)
				} else if !s.dropOldest(0) {
					failed(err)
					_ = Sleep(s.ctx, 50*time.Millisecond)
				}
				continue
			}
			s.admit(conn)
			_ = WatchHost(conn, Patient) // it fails only on a closed connection, which the handshake reports
			s.running.Go(func() {
				var request Request
				proving, cancel := wait.WithTimeout(s.ctx, handshakeTimeout)
				var proven net.Conn
				err := Within(proving, conn, func() (err error) {
					proven, err = challenge(conn, key, &request, func() { s.release(conn) })
					return err
				})
				cancel()
				if errors.Is(err, ErrRefused) || errors.Is(err, ErrNoKey) {
					s.refused.Add(1)
				} else if errors.Is(err, ErrVersion) {
					s.sawOtherVersion.Store(true)
				}
				if err != nil {
					s.release(conn)
					_ = conn.Close()
					return
				}
				handle(s.ctx, proven, request)
			})
		}
	})
}

func (s *Server) admit(conn net.Conn) {
	// Strangers never get more than a quarter of the descriptors.
	s.dropOldest(int(min(maxUnproven, sys.OpenFileLimit()/4)) - 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unproven = append(s.unproven, caller{conn, time.Now()})
}

func (s *Server) graceOfOldest() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.unproven) == 0 {
		return 0
	}
	return provingGrace - time.Since(s.unproven[0].since)
}

// dropOldest closes the oldest unproven connection if there are more than keep.
func (s *Server) dropOldest(keep int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.unproven) <= max(0, keep) {
		return false
	}
	_ = s.unproven[0].Close()
	s.unproven = slices.Delete(s.unproven, 0, 1)
	return true
}

func (s *Server) release(conn net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unproven = slices.DeleteFunc(s.unproven, func(other caller) bool { return other.Conn == conn })
}

// Close stops listening and waits for the handlers.
func (s *Server) Close() {
	s.cancel()
	s.StopListening()
	s.running.Wait()
}

// StopListening refuses new connections, and leaves the open ones alone.
func (s *Server) StopListening() { _ = s.listener.Close() }
