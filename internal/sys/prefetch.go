//go:build (amd64 || arm64) && !purego

package sys

// Prefetch starts to bring memory's cache lines to this core. It does not wait for them, and never faults.
//
//go:noescape
func Prefetch(memory []byte)

// PrefetchToWrite is Prefetch that also takes the lines away from the other cores.
//
//go:noescape
func PrefetchToWrite(memory []byte)
