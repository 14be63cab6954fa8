package hier

import "github.com/hiercoll/hiercoll/internal/version"

// Version is hiercoll's version, as in "1.2.3". The command, the Python package and the preloaded library report the same.
func Version() string { return version.Number }
