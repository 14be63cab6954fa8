package config

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"
)

func TestDefaultsAreValidAndFew(t *testing.T) {
	for _, s := range Table {
		if canonical, err := s.read(new(Values), Entry{Text: s.Default}); s.Default != "" && err != nil {
			t.Errorf("%s: %q, %v", s.Name, canonical, err)
		}
	}
	if len(Table) > 38 {
		t.Errorf("there are %d settings", len(Table))
	}
}

func TestValuesAsPeopleWriteThem(t *testing.T) {
	for variable, want := range map[string]string{
		"HIER_SHM=No": "off", "HIER_SHM= TRUE\r": "on", `HIER_SHM="0"`: "off",
		"HIER_CHUNK=64KiB": "64k", "HIER_CHUNK=65536": "64k", "HIER_CHUNK=0.5 M": "512k", "HIER_CHUNK=Auto": "auto",
		"HIER_TIMEOUT=90S": "1m30s", "HIER_TIMEOUT=0": "0s", "HIER_ADDR=[::1]:80": "[::1]:80",
		"HIER_ALLREDUCE=Ring, Recursive_Doubling:-64K": "recursive-doubling:0-64k,ring",

		"HIER_SHM=maybe": "use on or off", "HIER_CHUNK=2M": "from 64 to 1M, or auto", "HIER_LEADERS=0": "from 1 to 8",
		"HIER_TIMEOUT=30": "with its unit", "HIER_ADDR=node0": "host and a port", "HIER_LOG=loud": "off, warn, info, debug",
		"HIER_BCAST=ring": "linear, binomial, chain", "HIER_ALLREDUCE=ring,linear": "both cover every size",
		"HIER_ALLREDUCE=ring:0-2k,linear:1k-": "overlaps", "HIER_ALLREDUCE=ring:2k-1k": "not a range",
		"HIER_NODE=" + strings.Repeat("x", 5000): "the limit is 4096", "HIER_CONFIG=/": "give the path of a settings file",
		"HIER_CONFIG=/dev/zero": "larger than the limit", "HIER_SMH=off": "did you mean HIER_SHM?", "hier_shm=off": "did you mean HIER_SHM?",
	} {
		c, err := Load(nil, []string{variable})
		name, _, _ := strings.Cut(variable, "=")
		if got := c.Given[name].Text; got != want && !strings.Contains(fmt.Sprint(err, c.Warnings), want) {
			t.Errorf("%.40q gave %q, %v, %v; want %q", variable, got, err, c.Warnings, want)
		}
	}
}

func loadFile(t *testing.T, text string, options Given, environ ...string) (*Config, error) {
	path := filepath.Join(t.TempDir(), "settings")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	c, err := Load(options, append(environ, File+"="+path))
	c.FilePath = ""
	return c, err
}

func TestAnOptionBeatsTheEnvironmentWhichBeatsTheFile(t *testing.T) {
	c, err := loadFile(t, "HIER_CHUNK=1k\nHIER_SMALL=1k\n\nHIER_LEADERS=1", Given{Chunk: {"3k", "option"}}, "HIER_CHUNK=2k", "HIER_SMALL=2k", "HIER_LEADERS=")
	if err != nil || c.Chunk != 3<<10 || c.Small != 2<<10 || c.Leaders != 1 || !strings.HasSuffix(c.Given[Leaders].Source, "line 4") {
		t.Errorf("got %+v, %v", c.Given, err)
	}
}

func TestAFileReadsTheSameHoweverItIsSaved(t *testing.T) {
	const clean = "HIER_SHM=off\nHIER_ALLREDUCE=ring:1M-\nHIER_NODE=rack é\n"
	want, _ := loadFile(t, clean, nil)
	wide := []byte{0xFF, 0xFE}
	for _, unit := range utf16.Encode([]rune(strings.ReplaceAll(clean, "\n", "\r\n"))) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{
		strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"), "\uFEFF" + strings.TrimSpace(clean), string(wide), clean + clean,
		"# tuned\n\n  export hier_shm = OFF # why not\n\tHIER_ALLREDUCE='Ring:1m-'\nHIER_NODE=\"rack é\"  \n",
	} {
		if got, err := loadFile(t, text, nil); err != nil || !reflect.DeepEqual(got.Values, want.Values) || got.SHM || len(got.Warnings) > 0 {
			t.Errorf("%q gave %+v, %v", text, got.Values, err)
		}
	}
}

func TestABadFileNamesTheLineAndNeverTheToken(t *testing.T) {
	for text, want := range map[string]string{
		"\nHIER_SHM off": "line 2: write it as KEY=value", `HIER_TOKEN="secret`: "line 1", "HIER_TOKEN=secret\nHIER_TOKEN=secret2": "remove one",
		"HIER_TOKEN=secret#1": "quote the value", "HIER_CONFIG=other": "cannot name another", "HIER_SHM=2": `line 1): use on or off`,
	} {
		if _, err := loadFile(t, text, nil); !strings.Contains(fmt.Sprint(err), want) || strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

// Whatever is accepted must mean the same once it is in canonical form, in which other ranks get it.
func FuzzSettings(f *testing.F) {
	for _, seed := range []string{
		"HIER_SHM=off\nHIER_CHUNK=1.5k", "HIER_BCAST=chain:1k-2k,binomial", `HIER_TRACE="'a'"`, "HIER_TIMEOUT=1h\x00", "export =", `HIER_SOCKET_DIR="\ud800"`,
		"HIER_SMALL=99999999999999999999T", `HIER_TRACE="'\"a\"'"`, `HIER_TRACE="''"`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c := Defaults()
		given, err := c.parseLines("file", strings.Split(text, "\n"))
		if err == nil {
			err = c.apply(given)
		}
		if err != nil {
			return
		}
		if again, err := Defaults().With(c.Given); err != nil || !reflect.DeepEqual(again.Values, c.Values) {
			t.Errorf("%+v became %+v, %v", c.Values, again.Values, err)
		}
	})
}

var update = flag.Bool("update", false, "rewrite the table in docs/settings.md")

func TestTheDocsListEverySetting(t *testing.T) {
	const path, heading = "../../docs/settings.md", "| Setting | Scope | Default | Meaning |\n|---|---|---|---|\n"
	table := heading
	for _, s := range Table {
		table += fmt.Sprintf("| `%s` | %s | %s | %s |\n", s.Name, []string{"rank", "job", "every rank"}[s.Scope], s.Default, s.Meaning)
	}
	text, err := os.ReadFile(path)
	before, rest, _ := strings.Cut(string(text), heading)
	_, after, _ := strings.Cut(rest, "\n\n")
	if want := before + table + "\n" + after; *update && err == nil {
		err = os.WriteFile(path, []byte(want), 0o600)
	} else if want != string(text) {
		t.Error("the table is out of date: run go test ./internal/config -update")
	}
	if err != nil {
		t.Error(err)
	}
}
