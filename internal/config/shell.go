package config

import (
	"regexp"
	"strings"
)

var (
	// quoting matches the parts of a value that are not bare: quoted text, and a comment.
	quoting = regexp.MustCompile(`'[^']*'|"(?:[^"\\]|\\.)*"|#.*`)
	// expansion matches what a shell replaces, inside double quotes too: a command, a variable or a home folder.
	expansion = regexp.MustCompile("`" + `|\$[\w({\[@*?!$#-]|^"?~([\w.-]*/|"?$)`)
	// operator matches what ends a bare value in a shell. Inside a word, as in a password, these characters stay text.
	operator = regexp.MustCompile(`^<\(|\s[|&<>]|[;\\](\s|$)|[\s;](export\s|(?i:HIER_)\w+=)`)
)

// hasShellSyntax reports whether a value, as it is written, was meant for a shell to evaluate.
func hasShellSyntax(written string) bool {
	found := false
	bare := quoting.ReplaceAllStringFunc(written, func(part string) string {
		if part[0] == '#' {
			return ""
		}
		found = found || part[0] == '"' && expansion.MatchString(part)
		return "_"
	})
	bare = strings.TrimSpace(bare)
	return found || expansion.MatchString(bare) || operator.MatchString(bare)
}
