//go:build amd64 && !purego && !race

package sys

import (
	"sync/atomic"
	"unsafe"
)

// StoreRelease stores after all earlier loads and stores, but lets later loads pass it. On amd64 that is
// a plain move, where Store is a full fence of 20 cycles or more. Go's compiler keeps stores in their order.
func StoreRelease(word *atomic.Uint64, value uint64) { *(*uint64)(unsafe.Pointer(word)) = value }
