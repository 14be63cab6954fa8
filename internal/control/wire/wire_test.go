package wire

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

var key = Credential{Key: Key("the job's key")}

// serve starts a server that lasts as long as the test.
func serve(t *testing.T, key Credential, handle func(ctx context.Context, conn net.Conn, request string)) (address string) {
	server, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	Serve(server, key, handle, func(err error) { t.Error(err) })
	t.Cleanup(server.Close)
	return server.Addr().String()
}

// echo starts a server that answers a request with itself.
func echo(t *testing.T) (address string) {
	return serve(t, key, func(_ context.Context, conn net.Conn, request string) {
		defer conn.Close()
		_ = Write(conn, request)
	})
}

func wantEcho(t *testing.T, address string) {
	t.Helper()
	conn, err := Dial(t.Context(), address, key, "request")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	var answer string
	if err := Read(conn, MaxFrame, &answer); err != nil || answer != "request" {
		t.Fatalf("got %q, %v", answer, err)
	}
}

func connect(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// A tape plays what the other side said, and records what this side says.
type tape struct {
	net.Conn
	from io.Reader
	to   io.Writer
}

func (t tape) Read(b []byte) (int, error)  { return t.from.Read(b) }
func (t tape) Write(b []byte) (int, error) { return t.to.Write(b) }

func asCaller(from io.Reader, to io.Writer) error {
	_, err := introduce(tape{from: from, to: to}, key, "request")
	return err
}

func asServer(from io.Reader, to io.Writer, proven func()) error {
	_, err := challenge(tape{from: from, to: to}, key, new(any), proven)
	return err
}

func greetingOf(version uint16) []byte {
	text, _ := binary.Append(nil, binary.LittleEndian, greeting{Magic: magic, Version: version})
	return text
}

func TestOnlyTheKeyOpens(t *testing.T) {
	address := echo(t)
	for _, wrong := range []Key{nil, Key("another"), key.Key.Derive("")} {
		if _, err := Dial(t.Context(), address, Credential{Key: wrong}, "request"); !errors.Is(err, ErrRefused) {
			t.Errorf("key %q: %v", wrong, err)
		}
	}
	wantEcho(t, address)
}

func TestARecordedHandshakeOpensNothing(t *testing.T) {
	address := echo(t)
	conn := connect(t, address)
	var said, heard bytes.Buffer
	if err := asCaller(io.TeeReader(conn, &heard), io.MultiWriter(conn, &said)); err != nil {
		t.Fatal(err)
	}
	if bytes.Contains(said.Bytes(), key.Key) || bytes.Contains(heard.Bytes(), key.Key) {
		t.Error("the key was sent")
	}
	if err := asServer(&said, io.Discard, func() {}); !errors.Is(err, ErrRefused) {
		t.Errorf("a server took an old caller's words: %v", err)
	}
	if err := asCaller(&heard, io.Discard); !errors.Is(err, ErrRefused) {
		t.Errorf("a caller took an old server's words: %v", err)
	}
}

func TestACallersProofIsNoServers(t *testing.T) {
	var mirror bytes.Buffer
	if err := asCaller(&mirror, &mirror); !errors.Is(err, ErrRefused) {
		t.Error(err)
	}
}

func TestAnotherVersionIsNamed(t *testing.T) {
	err := asCaller(bytes.NewReader(greetingOf(version+1)), io.Discard)
	if !errors.Is(err, ErrVersion) {
		t.Error(err)
	}
}

func TestSilentConnectionsAreBounded(t *testing.T) {
	address := echo(t)
	oldest := connect(t, address)
	for range maxUnproven {
		connect(t, address)
	}
	wantEcho(t, address)
	if answer, err := io.ReadAll(oldest); len(answer) > 0 || err != nil {
		t.Errorf("the oldest got %q, %v", answer, err)
	}
}

func TestDialEndsWithItsContext(t *testing.T) {
	silent, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		if conn, err := silent.listener.Accept(); err == nil {
			t.Cleanup(func() { _ = conn.Close() })
		}
		cancel()
	}()
	if _, err := Dial(ctx, silent.Addr().String(), key, "request"); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestFramesHaveALimit(t *testing.T) {
	frame, _ := Encode(strings.Repeat("x", MaxFrame-2))
	if err := Read(bytes.NewReader(frame), MaxFrame, new(string)); err != nil {
		t.Error(err)
	}
	// The length alone is enough to refuse it.
	if err := Read(bytes.NewReader(frame[:4]), MaxFrame-1, new(string)); err == nil || !strings.Contains(err.Error(), "over the limit of 131071") {
		t.Error(err)
	}
}

func TestDerivedKeysDependOnWherePartsEnd(t *testing.T) {
	if bytes.Equal(key.Key.Derive("ab", "c"), key.Key.Derive("a", "bc")) {
		t.Error("they are equal")
	}
}

func FuzzRead(f *testing.F) {
	for _, seed := range []string{"", "\x02\x00\x00\x00{}rest", "\xff\xff\xff\xff", "\x05\x00\x00\x00[1", "\x00\x00\x00\x00"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		const limit = 64
		r := bytes.NewReader(input)
		err := Read(r, limit, new(any))
		if used := len(input) - r.Len(); used > 4+limit || err == nil && used != 4+int(binary.LittleEndian.Uint32(input)) {
			t.Errorf("it read %d bytes, with %v", used, err)
		}
	})
}

func FuzzHandshake(f *testing.F) {
	for _, seed := range [][]byte{nil, []byte("hello"), greetingOf(0), append(greetingOf(version), make([]byte, 40)...)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		var said bytes.Buffer
		if asServer(bytes.NewReader(input), &said, func() { t.Error("it counts as proven") }) == nil {
			t.Error("a server let it in")
		}
		greeted := bytes.HasPrefix(input, magic[:])
		if said.Next(len(greetingOf(0))); len(bytes.Trim(said.Bytes(), "\x00")) > 0 || !greeted && said.Cap() > 0 {
			t.Errorf("a server said %q", said.Bytes())
		}
		if asCaller(bytes.NewReader(input), io.Discard) == nil {
			t.Error("a caller trusted it")
		}
	})
}

// A slowCloser wakes its reader some time before it is closed, as a socket does.
type slowCloser struct {
	closing chan struct{}
	closed  atomic.Bool
}

func (c *slowCloser) Close() error {
	close(c.closing)
	time.Sleep(20 * time.Millisecond)
	c.closed.Store(true)
	return nil
}

func TestAnEndedContextLeavesTheConnectionClosed(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	conn := &slowCloser{closing: make(chan struct{})}
	err := Within(ctx, conn, func() error {
		cancel()
		<-conn.closing
		return nil
	})
	if !errors.Is(err, context.Canceled) || !conn.closed.Load() {
		t.Errorf("got %v; closed: %v", err, conn.closed.Load())
	}
}
