//go:build !(amd64 || arm64) || purego

package sys

// Pause does nothing without assembly.
func Pause() {}
