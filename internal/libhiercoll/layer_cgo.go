//go:build linux && cgo

package main

// #include "hiercoll.h"
// static inline void callProgress(struct hier_layer *layer) { layer->progress(); }
// static inline void callRaise(struct hier_layer *layer, char *text) { layer->raise(layer, text); }
import "C"

import (
	"sync/atomic"
	"time"
	"unsafe"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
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
	p := placement{ranks: path.Size(), nodes: len(path.Layout.Nodes), isOpenMPI: bool(isOpenMPI), hasDevices: bool(hasDevices), isLent: path.IsLent()}
	for i, kind := range kinds {
		served := p.served(kind, path.Settings)
		policy.least_bytes[i], policy.most_bytes[i] = C.int64_t(served.least), C.int64_t(served.most)
	}
	policy.adopts_at_once = C.bool(path.Settings.Reproducible || servesAll(path.Settings))
	policy.serves_nothing = path.Settings.MPI == config.None
	policy.records_calls = C.bool(path.Job.Trace != nil || path.Log.Core().Enabled(zap.DebugLevel))
	// As with plans, only rank 0 logs the counts, except at debug level.
	policy.logs_counts = C.bool(path.Log.Core().Enabled(zap.DebugLevel) || path.Rank == 0 && path.Log.Core().Enabled(zap.InfoLevel))
}

//export hierRecord
func hierRecord(world C.hier_group, r *C.struct_hier_record) {
	keepRoomForSignals()
	fields := map[string]any{"communicator": C.GoString(r.communicator), "ranks": int(r.ranks)}
	for name, value := range map[string]C.int64_t{"bytes": r.bytes, "root": r.root} {
		if value >= 0 {
			fields[name] = int64(value)
		}
	}
	if c := groupOf(r.served_by).comm; c == nil {
		fields["passed to MPI"] = C.GoString(r.why)
	} else if plan := c.Path().Engine.Last(); plan != nil {
		fields["method"], fields["algorithm"] = plan.MethodName(c.Size()), plan.Algorithm().Name
	}
	record(groupOf(world).comm.Path(), "MPI_"+C.GoString(r.name), time.Duration(r.nanoseconds), fields)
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
		if s.Kind == call.AllreduceFunc {
			s.Type, s.Folded = kernel.Uint8, pairs[c.dtype].size
		}
		copied.Calls = append(copied.Calls, call.Logged{Signature: s, IsUnsupported: c.route == C.HIER_UNSUPPORTED, IsInvalid: c.route == C.HIER_INVALID})
		copied.isLastPassed = c.route != C.HIER_SERVED
	}
	return copied
}
