// Package version has the one version of the command, the Go packages, the Python package and the preloaded library.
package version

import (
	_ "embed"
	"strings"
)

//go:embed VERSION
var file string

// Number is as in "1.2.3".
var Number = strings.TrimSpace(file)
