package wire

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	release "github.com/hiercoll/hiercoll/internal/version"
)

// The handshake, in which each side proves that it has the key without sending it:
//
//	caller  greeting
//	server  greeting
//	        TLS 1.3, if either greeting asks for it on TCP; the rest goes inside that
//	caller  HMAC(key, "caller", both nonces), and a frame that says what it wants
//	server  HMAC(key, "server", both nonces), or zeros to refuse
//
// The server says nothing until it is greeted, and nothing that depends on the
// key until the caller has proved it. Under TLS the proofs also cover a value exported from the session (channel binding).
// That defeats a man in the middle, so no certificate needs to be trusted.

// version must change whenever the format of anything that ranks exchange does, including shared memory.
const version = 5

var magic = [8]byte{'h', 'i', 'e', 'r', 'c', 'o', 'l', 'l'}

type greeting struct {
	Magic    [8]byte
	Version  uint16
	Encrypts uint16 // 1 or 0
	Nonce    [32]byte
}

// The ways in which a handshake fails that trying again cannot fix.
var (
	ErrStranger = errors.New("what answers there is not a hiercoll rank")
	ErrVersion  = errors.New("the ranks were built with different versions of hiercoll")
	ErrRefused  = errors.New("the rank there has another key")
)

// A handshake is one end's state during the handshake.
type handshake struct {
	net.Conn       // replaced by secure
	credential     Credential
	own, theirs    greeting
	isServer       bool
	sessionBinding []byte
}

func newHandshake(conn net.Conn, c Credential, isServer bool) *handshake {
	h := &handshake{Conn: conn, credential: c, own: greeting{Magic: magic, Version: version}, isServer: isServer}
	if c.asksForTLS(conn) {
		h.own.Encrypts = 1
	}
	_, _ = rand.Read(h.own.Nonce[:]) // it never fails
	return h
}

func (h *handshake) proof(role string) []byte {
	caller, server := h.own, h.theirs
	if h.isServer {
		caller, server = server, caller
	}
	return h.credential.Key.Derive(role, string(caller.Nonce[:]), string(server.Nonce[:]), string(h.sessionBinding))
}

func (h *handshake) greet() error { return binary.Write(h, binary.LittleEndian, &h.own) }

func (h *handshake) readGreeting() error {
	g := &h.theirs
	if _, err := io.ReadFull(h, g.Magic[:]); err != nil {
		return err
	}
	if g.Magic != magic {
		return ErrStranger
	}
	var rest [4 + len(g.Nonce)]byte
	_, err := io.ReadFull(h, rest[:])
	g.Version, g.Encrypts, g.Nonce = binary.LittleEndian.Uint16(rest[:]), binary.LittleEndian.Uint16(rest[2:]), [32]byte(rest[4:])
	return err
}

// secure starts TLS if either end asks for it. So a forged greeting cannot make an end that wants TLS go without.
func (h *handshake) secure() error {
	tcp, isTCP := h.Conn.(*net.TCPConn)
	if !isTCP || h.own.Encrypts == 0 && h.theirs.Encrypts == 0 {
		return nil
	}
	session, binding, err := startSession(tcp, h.isServer)
	if err == nil {
		h.Conn, h.sessionBinding = session, binding
		h.credential.Key, err = h.credential.keyForTLS()
	}
	return err
}

// introduce is the caller's side. It returns the connection to use from then on.
func introduce(conn net.Conn, c Credential, request any) (net.Conn, error) {
	h := newHandshake(conn, c, false)
	frame, err := Encode(request)
	if err == nil {
		err = h.greet()
	}
	if err == nil {
		err = h.readGreeting()
	}
	if err == nil && h.theirs.Version != version {
		err = fmt.Errorf("%w (protocol %d here, %d there): this is hiercoll %s; run one version everywhere", ErrVersion, version, h.theirs.Version, release.Number)
	}
	if err == nil {
		err = h.secure()
	}
	if err == nil {
		_, err = h.Write(append(h.proof("caller"), frame...))
	}
	if err == nil {
		err = h.expectProof("server")
	}
	return h.Conn, err
}

// challenge is the server's side. It calls proven once the caller has proved the key, just before it sends the server's proof.
func challenge(conn net.Conn, c Credential, request any, proven func()) (net.Conn, error) {
	h := newHandshake(conn, c, true)
	err := h.readGreeting()
	if err == nil {
		err = h.greet()
	}
	if err == nil && h.theirs.Version != version {
		err = ErrVersion
	}
	if err == nil {
		err = h.secure()
	}
	if err == nil {
		err = h.expectProof("caller")
	}
	if errors.Is(err, ErrRefused) || errors.Is(err, ErrNoKey) {
		_, _ = h.Write(make([]byte, sha256.Size)) // tells the caller that its key is wrong
	}
	if err == nil {
		err = Read(h, MaxFrame, request)
	}
	if err == nil {
		proven()
		_, err = h.Write(h.proof("server"))
	}
	return h.Conn, err
}

func (h *handshake) expectProof(role string) error {
	got := make([]byte, sha256.Size)
	if _, err := io.ReadFull(h, got); err != nil {
		return err
	}
	if !hmac.Equal(got, h.proof(role)) {
		return ErrRefused
	}
	return nil
}
