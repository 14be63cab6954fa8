package run

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func describe(slots Slots, err error) string {
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(slots.Place())
}

var hostLists = map[string]string{
	"a:2,b":               "[a b] [0 0 1]",
	"A : 1 , 'b':2, a,":   "[a b] [0 1 1 0]",
	"Me@[FD00::1]:2":      "[Me@fd00::1] [0 0]",
	"":                    "no host is named",
	"a:0":                 "1 rank or more",
	"a:16384,b":           "16384 at most",
	"a:99999999999999999": "16384 at most",
	"fd00::1":             "in brackets",
	"-v":                  "is not a host",
	"a;b":                 "is not a host",
}

func TestParseHosts(t *testing.T) {
	for list, want := range hostLists {
		if got := describe(ParseHosts(list)); !strings.Contains(got, want) {
			t.Errorf("%q: got %q, want %q", list, got, want)
		}
	}
}

var hostfiles = map[string]string{
	"\ufeff# two hosts\r\na slots=2 max-slots=4\r\n\r\nb:1 # the last\r\n": "[a b] [0 0 1]",
	"a\nb\na\n":      "[a b] [0 1 0]",
	"a 2\n":          "[a] [0 0]",
	"a\nb cores=2\n": "line 2",
	"# none\n":       "no host is named",
}

func readHostfile(t *testing.T, text string) (Slots, error) {
	return ReadHostfile(testkit.WriteFile(t, t.TempDir()+"/hosts", text))
}

func TestReadHostfile(t *testing.T) {
	for text, want := range hostfiles {
		if got := describe(readHostfile(t, text)); !strings.Contains(got, want) {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
	if got := describe(ReadHostfile("/dev/zero")); !strings.Contains(got, "limit of 1024 KiB") {
		t.Error(got)
	}
}

func FuzzHosts(f *testing.F) {
	for _, seeds := range []map[string]string{hostLists, hostfiles} {
		for text := range seeds {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		check := func(slots Slots, err error) {
			if (err == nil) != (len(slots) > 0) || len(slots) > config.MaxRanks {
				t.Errorf("%d slots, and %v", len(slots), err)
			}
			for _, name := range slots {
				if name == "" || name[0] == '-' || strings.ContainsAny(name, " \t\r\n'\"`$;&|<>()\\*") {
					t.Fatalf("ssh would misread %q", name)
				}
			}
		}
		check(ParseHosts(text))
		check(readHostfile(t, text))
	})
}
