//go:build amd64 && !purego && !race

package sys

import "sync/atomic"

// StoreRelease stores after all earlier loads and stores, but lets later loads
// pass it. On amd64 that is a plain move, where Store is a full fence of 20 cycles or more.
//
//go:noescape
func StoreRelease(word *atomic.Uint64, value uint64)
