//go:build !(amd64 || arm64) || purego

package sys

// Prefetch does nothing without assembly.
func Prefetch([]byte) {}

// PrefetchToWrite does nothing without assembly.
func PrefetchToWrite([]byte) {}
