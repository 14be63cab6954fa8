//go:build linux && cgo

package main

// #cgo LDFLAGS: -Wl,--wrap=pthread_attr_init
// #include "hiercoll.h"
// extern char **environ;
import "C"

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/memory"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// cEnviron is the environment as C sees it.
func cEnviron() (environ []string) {
	for entry := C.environ; entry != nil && *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(entry))) {
		environ = append(environ, C.GoString(*entry))
	}
	return environ
}

func groupOf(number C.hier_group) *group { return find(int64(number)) }

//export hierOpen
func hierOpen(o *C.struct_hier_options) C.hier_group {
	refreshSettings(cEnviron())
	labels := phrase.Labels{Job: C.GoString(o.job), Group: C.GoString(o.name), Renamed: new(atomic.Pointer[string])}
	if o.world_ranks != nil {
		labels.Ranks = slices.Clone(intsAt(o.world_ranks, o.size))
	}
	return C.hier_group(open(labels, openOptions{
		rank: int(o.rank), size: int(o.size), timeout: C.GoString(o.timeout), isPatient: o.is_patient != 0, mayBeLaunched: o.may_be_launched != 0,
		settingsFrom: groupOf(o.settings_from).comm, layer: layerOf(o.layer),
	}))
}

//export hierGetRootInfo
func hierGetRootInfo(number C.hier_group, into *C.char, limit C.int64_t) C.int64_t {
	return C.int64_t(copy(view(unsafe.Pointer(into), limit), groupOf(number).store.get()))
}

//export hierSetRootInfo
func hierSetRootInfo(number C.hier_group, info *C.char) { groupOf(number).store.set(C.GoString(info)) }

//export hierJoined
func hierJoined(number C.hier_group, milliseconds C.int64_t) C.bool {
	select {
	case <-groupOf(number).joined:
		return true
	case <-time.After(time.Duration(milliseconds) * time.Millisecond):
		return false
	}
}

//export hierShrink
func hierShrink(number C.hier_group, size C.int64_t, kept *C.int64_t) C.hier_group {
	return C.hier_group(groupOf(number).shrink(slices.Clone(intsAt(kept, size))))
}

//export hierRename
func hierRename(number C.hier_group, name *C.char) {
	if g := groupOf(number); g.comm != nil {
		g.labels.Renamed.Store(new(C.GoString(name)))
		g.comm.SetName("group " + g.labels.Name()) // for the trace
	}
}

//export hierSetTimeout
func hierSetTimeout(number C.hier_group, timeout C.int64_t) {
	if c := groupOf(number).comm; c != nil {
		c.Failures().SetTimeout(microseconds(timeout))
	}
}

//export hierAbort
func hierAbort(number C.hier_group, cause *C.char) {
	groupOf(number).comm.Abort(errors.New(C.GoString(cause)))
}

//export hierClose
func hierClose(number C.hier_group) { closeGroup(int64(number)) }

//export hierFailure
func hierFailure(number C.hier_group, into *C.struct_hier_error) C.bool {
	groupOf(number).noteAbandonment()
	f := groupOf(number).failure.Load()
	if into == nil {
		return f != nil
	} else if into.kind = C.HIER_OK; f != nil {
		describeError(into, f)
	}
	return f != nil
}

//export hierRun
func hierRun(r *C.struct_hier_request) C.bool {
	keepRoomForSignals()
	g, calls, ok := groupOf(r.group), callsOf(r), true
	g.begin(microseconds(r.microseconds))
	for i := 0; ok && i < len(calls); i++ {
		var args call.Args
		c := &calls[i]
		describe(&args, c, g.comm.Size())
		if args.Dst, args.Src = view(c.dst, c.dst_bytes), view(c.src, c.src_bytes); args.Kind == call.Bcast {
			args.Src = args.Dst
		}
		if args.Kind == call.Refused {
			ok = g.refuse()
		} else {
			ok = g.note(g.comm.Run(context.Background(), &args))
		}
	}
	g.end()
	return C.bool(ok)
}

//export hierCurrent
func hierCurrent(number C.hier_group) C.int64_t {
	g := groupOf(number)
	if g.gpu.Load() != nil && g.comm.HasRequests() {
		return C.int64_t(raw.Peek(&g.calls))
	}
	return C.int64_t(g.current.Load())
}

//export hierAlloc
func hierAlloc(number C.hier_group, bytes C.int64_t) unsafe.Pointer {
	g := groupOf(number)
	g.begin(0)
	defer g.end()
	buffer, err := memory.Alloc(context.Background(), g.comm, kernel.Uint8, int(bytes))
	g.note(err)
	return unsafe.Pointer(unsafe.SliceData(buffer))
}

//export hierFree
func hierFree(address unsafe.Pointer) { _ = memory.Free(view(address, 1)) } // cannot fail for an address from hierAlloc

//export hierStats
func hierStats(number C.hier_group, into *C.struct_hier_stats) {
	s := groupOf(number).comm.Stats()
	*into = C.struct_hier_stats{
		calls: C.int64_t(s.Calls), bytes_sent: C.int64_t(s.Cost.BytesSent), messages: C.int64_t(s.Cost.Messages), operations: C.int64_t(s.Cost.Operations),
		waited_ns: C.int64_t(s.Waited), waited_for_arrival_ns: C.int64_t(s.WaitedForArrival), bytes_saved: C.int64_t(s.BytesSaved),
	}
}

//export hierLog
func hierLog(number C.hier_group, text *C.char) {
	groupOf(number).comm.Path().Log.Info(C.GoString(text))
}

//export hierPrepareThread
func hierPrepareThread() { keepRoomForSignals() }
