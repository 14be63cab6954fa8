package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestShellSyntaxInAFileIsRefusedWithoutShowingIt(t *testing.T) {
	for _, line := range []string{
		"HIER_TOKEN=$(cat secret)", "HIER_TOKEN=`cat secret`", "HIER_TOKEN=$secret", "export hier_token = ${secret:-x} # why",
		`HIER_TOKEN="$secret"`, `HIER_TOKEN="it's $secret's"`, `HIER_TOKEN="$(cat "secret")"`, `HIER_TOKEN='a'$secret`, `HIER_TOKEN="\$secret"`,
		"HIER_TOKEN=secret$$", "HIER_TOKEN=secret$1", "HIER_TOKEN=$'secret'", "HIER_TOKEN=${#secret}", "HIER_LEADERS=$((secret))",
		"HIER_TRACE=~/secret", `HIER_TRACE="~/secret"`, "HIER_TRACE=~secret/t", "HIER_SOCKET_DIR=~", "HIER_TRACE=<(secret)",
		"HIER_TOKEN=secret; export HIER_TOKEN", "HIER_TOKEN=secret;", "HIER_TOKEN=secret && true", "export HIER_TOKEN=secret HIER_SHM=off",
		`HIER_TOKEN=secret\`, "source secret",
	} {
		c, err := loadFile(t, "\n"+line, nil)
		if text := fmt.Sprint(err); !strings.Contains(text, "line 2") || !strings.Contains(text, "no shell script") || strings.Contains(text, "secret") || c.Token != "" {
			t.Errorf("%s gave %v", line, err)
		}
	}
}

func TestTextThatOnlyLooksLikeShellSyntaxIsKept(t *testing.T) {
	for written, want := range map[string]string{
		"'$(a) `b` $c; ~/'": "$(a) `b` $c; ~/", "'~/a'": "~/a", `"a"'$b'`: "a$b", "a # or $(b), it's `c`": "a",
		"a$": "a$", `"a$"`: "a$", "a~/b": "a~/b", "~a": "~a", "a&b;c|(d)": "a&b;c|(d)", `"a; b > c"`: "a; b > c", "YQ==": "YQ==",
		"é # a": "é", "a\t# b": "a", "'a #b' # c": "a #b",
	} {
		if c, err := loadFile(t, "PATH=$PATH:/opt\nHIER_TOKEN="+written, nil); err != nil || c.Token != want {
			t.Errorf("%s gave %q, %v", written, c.Token, err)
		}
	}
}
