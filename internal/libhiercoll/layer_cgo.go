//go:build linux && cgo

package main

// #include "hiercoll.h"
// static inline void callProgress(struct hier_layer *layer) { layer->progress(); }
// static inline void callRaise(struct hier_layer *layer, char *text) { layer->raise(layer, text); }
import "C"

import (
	"sync/atomic"
	"unsafe"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
)

// layerOf returns nil for NULL.
func layerOf(l *C.struct_hier_layer) *layer {
	if l == nil {
		return nil
	}
	return &layer{
		log: func() callLog { return readLog(&l.log) },
		progress: func() {
			keepRoomForSignals()
			C.callProgress(l)
		},
		raise: func(text string) { C.callRaise(l, (*C.char)(unsafe.Pointer(unsafe.StringData(text+"\x00")))) },
	}
}

//export hierPolicy
func hierPolicy(number C.hier_group, isOpenMPI, hasDevices C.bool, policy *C.struct_hier_policy) {
	path := groupOf(number).comm.Path()
	p := placement{ranks: path.Size(), nodes: len(path.Layout.Nodes), isOpenMPI: bool(isOpenMPI), hasDevices: bool(hasDevices)}
	for i, kind := range kinds {
		policy.least_bytes[i] = C.int64_t(p.leastServed(kind, path.Settings))
	}
	policy.adopts_at_once = C.bool(path.Settings.Reproducible)
	// As with plans, only rank 0 logs the counts, except at debug level.
	policy.logs_counts = C.bool(path.Log.Core().Enabled(zap.DebugLevel) || path.Rank == 0 && path.Log.Core().Enabled(zap.InfoLevel))
}

// readLog copies a log while it may be written, and leaves out the calls that were overwritten meanwhile.
func readLog(log *C.struct_hier_log) (copied callLog) {
	const length = C.HIER_LOGGED_CALLS
	begun := atomic.LoadUint64((*uint64)(&log.begun))
	calls := log.calls
	copied.First = max(atomic.LoadUint64((*uint64)(&log.begun))+1, length) - length
	copied.inCall = atomic.LoadUint64((*uint64)(&log.ended)) < begun
	for n := copied.First; n < begun; n++ {
		c := &calls[n%length]
		s := call.Signature{Count: int64(c.count), Root: int16(c.root), Kind: kinds[c.kind], Type: types[c.dtype], Op: ops[c.op]}
		copied.Calls = append(copied.Calls, call.Logged{Signature: s, IsUnsupported: c.route == C.HIER_UNSUPPORTED})
		copied.isLastPassed = c.route != C.HIER_SERVED
	}
	return copied
}
