package launchenv

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/control/torchstore"
)

// A script stands in for a launcher that gives fixed answers. test/startup has the real ones.
type script struct {
	io.Reader
	io.Writer
}

func (script) Close() error { return nil }

// A smallPMI is a launcher of one rank that cuts long values, as real ones do.
type smallPMI struct {
	bytes.Buffer
	limit     int
	values    map[string]string
	finalized bool
}

func (*smallPMI) Close() error { return nil }

func (s *smallPMI) Write(line []byte) (int, error) {
	field := environmentOf(strings.Fields(string(line))).get
	if field("cmd") == "put" {
		s.values[field("key")] = field("value")[:min(len(field("value")), s.limit-1)]
	}
	s.finalized = field("cmd") == "finalize"
	s.WriteString("cmd=" + map[string]string{
		"init": "response_to_init rc=0", "get_maxes": fmt.Sprint("maxes vallen_max=", s.limit), "get_my_kvsname": "my_kvsname kvsname=k",
		"put": "put_result", "barrier_in": "barrier_out", "get": "get_result value=" + s.values[field("key")], "finalize": "finalize_ack",
	}[field("cmd")] + "\n")
	return len(line), nil
}

func FuzzPMIKeepsAValue(f *testing.F) {
	f.Add(uint8(126), strings.Repeat("a b=c\n", 100))
	f.Add(uint8(0), "z")
	f.Add(uint8(7), "four")
	f.Fuzz(func(t *testing.T, limit uint8, value string) {
		launcher := &smallPMI{limit: 2 + int(limit), values: map[string]string{}}
		if got, err := newPMI(launcher).Share(t.Context(), value); len(value) < maxShared && (got != value || err != nil || !launcher.finalized) {
			t.Errorf("got %q, %v; finalized: %t", got, err, launcher.finalized)
		}
	})
}

const pmiStart = "cmd=response_to_init\ncmd=maxes vallen_max=64\ncmd=my_kvsname kvsname=k\ncmd=barrier_out\n"

var badPMIReplies = map[string]string{
	"":                                     "no response_to_init came",
	"cmd=response_to_init rc=-1\n":         "rc=-1",
	"HTTP/1.1 400\r\n":                     "expected response_to_init",
	strings.Repeat("x", 2*maxPMILine):      "too long",
	pmiStart + "cmd=get_result\n":          "did not arrive whole",
	pmiStart + "cmd=get_result value=?z\n": "invalid byte",
}

func nonRootPMI(replies string) *pmi {
	p := newPMI(script{strings.NewReader(replies), io.Discard})
	p.rank = 1
	return p
}

func TestBadPMIRepliesAreErrors(t *testing.T) {
	for replies, want := range badPMIReplies {
		if _, err := nonRootPMI(replies).Share(t.Context(), ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", replies, err, want)
		}
	}
}

func FuzzPMIReplies(f *testing.F) {
	f.Add(pmiStart + "cmd=get_result rc=0 value=6162z\ncmd=finalize_ack\n")
	f.Add("cmd=initack\ncmd=set size=4\ncmd=set rank=1\ncmd=set debug=0\n")
	for replies := range badPMIReplies {
		f.Add(replies)
	}
	f.Fuzz(func(t *testing.T, replies string) {
		p := nonRootPMI(replies)
		if err := p.identify(0); err == nil && (p.rank < 0 || p.size < 0) {
			t.Errorf("rank %d of %d", p.rank, p.size)
		}
		if _, err := nonRootPMI(replies).Share(t.Context(), ""); err == nil && !strings.Contains(replies, "cmd=finalize_ack") {
			t.Error("it did not finalize")
		}
	})
}

func FuzzTorchStoreReplies(f *testing.F) {
	for _, seed := range []string{"", "\x00\x02\x00\x00\x00\x00\x00\x00\x00ab", "\x00\xff\xff\xff\xff\xff\xff\xff\xff", "HTTP/1.1 400 Bad Request"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, replies string) {
		value, err := torchstore.Share(script{strings.NewReader(replies), io.Discard}, "key", "", false, maxShared)
		if len(value) > maxShared || err == nil && !strings.HasPrefix(replies[9:], value) {
			t.Errorf("got %q, %v", value, err)
		}
	})
}
