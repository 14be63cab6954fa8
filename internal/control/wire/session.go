package wire

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
)

// ErrTampered says that what arrived over an encrypted connection is not what was sent.
var ErrTampered = errors.New("its data was changed on the way")

// tlsConfig trusts any certificate: the handshake's proofs, which cover the session, say who the peer is.
var tlsConfig = sync.OnceValues(func() (*tls.Config, error) {
	public, private, _ := ed25519.GenerateKey(nil) // it never fails
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		InsecureSkipVerify: true, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	}, err
})

// A Session is a TCP connection under TLS. Its writes block, until Seal is first used.
type Session struct {
	*tls.Conn
	carrier *carrier
}

func startSession(conn *net.TCPConn, isServer bool) (s *Session, binding []byte, err error) {
	config, err := tlsConfig()
	if err != nil {
		return nil, nil, err
	}
	s = &Session{carrier: &carrier{TCPConn: conn, read: conn.Read}}
	if s.Conn = tls.Client(s.carrier, config); isServer {
		s.Conn = tls.Server(s.carrier, config)
	}
	if err := s.Handshake(); err != nil {
		return nil, nil, nameTampering(err)
	}
	state := s.ConnectionState()
	binding, err = state.ExportKeyingMaterial("EXPORTER-Channel-Binding", nil, 32) // RFC 9266
	return s, binding, errors.Join(err, s.carrier.checkLengths(&state, isServer))
}

// nameTampering wraps errors of the TLS protocol in ErrTampered, and returns errors of the socket unchanged.
func nameTampering(err error) error {
	_, isErrno := errors.AsType[syscall.Errno](err)
	if err == nil || isErrno || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed) {
		return err
	}
	return fmt.Errorf("%w (%w)", ErrTampered, err)
}

func (s *Session) Read(b []byte) (int, error) {
	n, err := s.Conn.Read(b)
	return n, nameTampering(err)
}

// Close sends no close_notify alert, which could block. Every message has a known length, so the reader still detects truncation.
func (s *Session) Close() error { return s.carrier.Close() }

// Seal returns the records that carry data, for the caller to send in order. They are valid until it is called again.
func (s *Session) Seal(data []byte) ([]byte, error) {
	c := s.carrier
	c.mu.Lock()
	c.keeps, c.records = true, c.records[:0]
	c.mu.Unlock()
	_, err := s.Write(data)
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.records, err
}

// Detach makes the session get its records from read, which returns syscall.EAGAIN when it has none. After Detach, write only with Seal.
func (s *Session) Detach(read func([]byte) (int, error)) {
	s.carrier.read, s.carrier.keeps = read, true
}

// Socket returns the connection that lies under conn, which may be conn itself.
func Socket(conn net.Conn) net.Conn {
	if s, isSession := conn.(*Session); isSession {
		return s.carrier.TCPConn
	}
	return conn
}

// IsInTheClear reports whether conn crosses a network without TLS.
func IsInTheClear(conn net.Conn) bool {
	_, isTCP := conn.(*net.TCPConn)
	return isTCP
}
