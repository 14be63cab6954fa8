//go:build (amd64 || arm64) && !purego

package sys

// Pause tells the processor that the caller is spinning.
func Pause()
