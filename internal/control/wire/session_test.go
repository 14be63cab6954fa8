package wire

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
)

const secret = "a pattern that must not be seen"

// intercept returns the address of a proxy that hands both connections to meddle, and what the server then heard.
func intercept(t *testing.T, server Credential, meddle func(caller, server *net.TCPConn)) (address string, heard chan string) {
	heard = make(chan string, 1)
	toServer := connect(t, serve(t, server, func(_ context.Context, conn net.Conn, request string) {
		heard <- request
		_ = conn.Close()
	}))
	proxy, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		defer proxy.Close()
		if conn, err := proxy.Accept(); err == nil {
			meddle(conn.(*net.TCPConn), toServer.(*net.TCPConn))
			_ = conn.Close()
		}
	}()
	return proxy.Addr().String(), heard
}

func forward(caller, server io.ReadWriter) {
	go func() { _, _ = io.Copy(server, caller) }()
	_, _ = io.Copy(caller, server)
}

// passGreetings passes them on as if their senders had said encrypts.
func passGreetings(caller, server net.Conn, encrypts uint16) {
	for _, way := range [][2]net.Conn{{caller, server}, {server, caller}} {
		var g greeting
		_ = binary.Read(way[0], binary.LittleEndian, &g)
		g.Encrypts = encrypts
		_ = binary.Write(way[1], binary.LittleEndian, &g)
	}
}

func TestOneEndThatAsksIsEnough(t *testing.T) {
	for _, asks := range [][2]bool{{false, false}, {true, false}, {false, true}, {true, true}} {
		capture := make(chan []byte, 1)
		address, heard := intercept(t, asking(asks[1]), func(caller, server *net.TCPConn) {
			go func() { _, _ = io.Copy(caller, server) }()
			seen, _ := io.ReadAll(io.TeeReader(caller, server))
			capture <- seen
		})
		conn, err := Dial(t.Context(), address, asking(asks[0]), secret)
		if err != nil || <-heard != secret {
			t.Fatalf("%v: %v", asks, err)
		}
		_ = conn.Close()
		want := !asks[0] && !asks[1]
		if seen := bytes.Contains(<-capture, []byte(secret)); seen != want || IsInTheClear(conn) != want {
			t.Errorf("%v: the request was seen: %v", asks, seen)
		}
	}
}

func TestNobodyIsTalkedOutOfEncryption(t *testing.T) {
	for _, asks := range [][2]bool{{true, false}, {false, true}} {
		address, heard := intercept(t, asking(asks[1]), func(caller, server *net.TCPConn) {
			passGreetings(caller, server, 0)
			forward(caller, server)
		})
		if _, err := Dial(t.Context(), address, asking(asks[0]), secret); err == nil || len(heard) > 0 {
			t.Errorf("%v: the ends met, with %v", asks, err)
		}
	}
}

func TestNobodySitsBetweenTwoSessions(t *testing.T) {
	address, heard := intercept(t, asking(true), func(caller, server *net.TCPConn) {
		passGreetings(caller, server, 1)
		front, _, err := startSession(caller, true)
		back, _, backErr := startSession(server, false)
		if err := errors.Join(err, backErr); err != nil {
			t.Error(err)
			return
		}
		forward(front, back)
	})
	if _, err := Dial(t.Context(), address, asking(true), secret); !errors.Is(err, ErrRefused) || len(heard) > 0 {
		t.Errorf("the ends met, with %v", err)
	}
}

func asking(forTLS bool) Credential {
	if forTLS {
		return Credential{Key: key.Key, Encrypt: config.On}
	}
	return key
}

// The rest of such a record never comes, so TLS alone would wait for it.
func TestARaisedLengthIsFoundAtOnce(t *testing.T) {
	address := serve(t, asking(true), func(ctx context.Context, conn net.Conn, _ string) {
		defer conn.Close()
		record, _ := conn.(*Session).Seal([]byte(secret))
		record[4]++
		_, _ = Socket(conn).Write(record)
		<-ctx.Done()
	})
	conn, err := Dial(t.Context(), address, key, "")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(20 * time.Second))
	if _, err := conn.Read(make([]byte, 100)); !errors.Is(err, errLength) || !errors.Is(err, ErrTampered) {
		t.Error(err)
	}
}

func TestOnlyPrivateAddressesAndOwnSubnetsStayInTheClear(t *testing.T) {
	for pair, want := range map[string]bool{
		"10.0.0.1 192.168.1.1": false, "100.64.0.1 172.16.0.1": false, "fd00::1 fd01::1": false, "127.0.0.1 ::ffff:127.0.0.2": false,
		"10.0.0.1 192.0.2.1": true, "192.0.2.1 10.0.0.1": true, "2001:db8::1 2001:db8:1::1": true, "10.0.0.1 172.32.0.1": true,
	} {
		local, remote, _ := strings.Cut(pair, " ")
		if IsPublic(netip.MustParseAddr(local), netip.MustParseAddr(remote)) != want {
			t.Errorf("%s is public: %v", pair, !want)
		}
	}
}
