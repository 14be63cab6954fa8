//go:build !amd64 || purego || race

package sys

import "sync/atomic"

// StoreRelease is Store, where that costs no more.
func StoreRelease(word *atomic.Uint64, value uint64) { word.Store(value) }
