//go:build linux && cgo

package main

// #include "hiercoll.h"
import "C"

import (
	"time"
	"unsafe"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// This file turns the numbers and structs of hiercoll.h into the core's.

var kinds = [C.HIER_KINDS]call.Kind{
	C.HIER_ALLREDUCE: call.Allreduce, C.HIER_REDUCE: call.Reduce, C.HIER_BCAST: call.Bcast, C.HIER_ALLGATHER: call.Allgather,
	C.HIER_REDUCE_SCATTER: call.ReduceScatter, C.HIER_BARRIER: call.Barrier, C.HIER_GATHER: call.Gather, C.HIER_SCATTER: call.Scatter,
	C.HIER_ALLTOALL_V: call.AlltoallV, C.HIER_ALLGATHER_V: call.AllgatherV, C.HIER_ALLTOALL: call.Alltoall, C.HIER_GATHER_V: call.GatherV,
	C.HIER_SCATTER_V: call.ScatterV, C.HIER_REDUCE_SCATTER_V: call.ReduceScatterV, C.HIER_SCAN: call.Scan, C.HIER_EXSCAN: call.Exscan,
	C.HIER_ALLREDUCE_PAIRS: call.AllreduceFunc, C.HIER_REFUSED: call.Refused,
}

var types = [...]kernel.Type{
	C.HIER_INT8: kernel.Int8, C.HIER_INT16: kernel.Int16, C.HIER_INT32: kernel.Int32, C.HIER_INT64: kernel.Int64,
	C.HIER_UINT8: kernel.Uint8, C.HIER_UINT16: kernel.Uint16, C.HIER_UINT32: kernel.Uint32, C.HIER_UINT64: kernel.Uint64,
	C.HIER_FLOAT16: kernel.Float16, C.HIER_BFLOAT16: kernel.BFloat16, C.HIER_FLOAT32: kernel.Float32, C.HIER_FLOAT64: kernel.Float64,
	C.HIER_COMPLEX64: kernel.Complex64, C.HIER_COMPLEX128: kernel.Complex128,
}

var pairs = [...]pair{
	C.HIER_FLOAT_INT: pairOf[float32, int32](), C.HIER_DOUBLE_INT: pairOf[float64, int32](), C.HIER_LONG_INT: pairOf[int64, int32](),
	C.HIER_SHORT_INT: pairOf[int16, int32](), C.HIER_TWO_INTS: pairOf[int32, int32](),
	C.HIER_TWO_FLOATS: pairOf[float32, float32](), C.HIER_TWO_DOUBLES: pairOf[float64, float64](),
}

var ops = [...]kernel.Op{
	C.HIER_SUM: kernel.Sum, C.HIER_AVG: kernel.Avg, C.HIER_PROD: kernel.Prod, C.HIER_MIN: kernel.Min, C.HIER_MAX: kernel.Max,
	C.HIER_AND: kernel.And, C.HIER_OR: kernel.Or, C.HIER_XOR: kernel.Xor,
}

var errorKinds = map[fault.Kind]C.int64_t{
	fault.System: C.HIER_ERROR_SYSTEM, fault.Invalid: C.HIER_ERROR_INVALID, fault.Mismatch: C.HIER_ERROR_MISMATCH, fault.Timeout: C.HIER_ERROR_TIMEOUT,
	fault.Canceled: C.HIER_ERROR_ABORTED, fault.Expired: C.HIER_ERROR_TIMEOUT, fault.Aborted: C.HIER_ERROR_ABORTED,
	fault.Left: C.HIER_ERROR_LEFT, fault.Died: C.HIER_ERROR_DIED, fault.Lost: C.HIER_ERROR_HOST_LOST, fault.Cut: C.HIER_ERROR_LINK_CUT,
}

func view(address unsafe.Pointer, bytes C.int64_t) []byte {
	return unsafe.Slice((*byte)(address), bytes)
}

// intsAt returns the caller's int64_t array as a slice, without copying. The core runs only where an int has 64 bits.
func intsAt(first *C.int64_t, count C.int64_t) []int {
	return unsafe.Slice((*int)(unsafe.Pointer(first)), count)
}

func microseconds(n C.int64_t) time.Duration { return time.Duration(n) * time.Microsecond }

func callsOf(r *C.struct_hier_request) []C.struct_hier_call {
	return unsafe.Slice(&r.call, r.call_count)
}

// describe fills in a call's arguments on size ranks, except for its buffers.
func describe(a *call.Args, c *C.struct_hier_call, size int) {
	a.Kind, a.Type, a.Op, a.Root = kinds[c.kind], types[c._type], ops[c.op], int(c.root)
	if a.Kind == call.AllreduceFunc {
		pairs[c._type].describe(a)
	}
	if c.counts != nil {
		counts := intsAt(c.counts, 2*C.int64_t(size))
		a.DstCounts, a.SrcCounts = counts[:size], counts[size:]
	}
}

// describeError fills in an error for the caller.
func describeError(to *C.struct_hier_error, from *failure) {
	labels := *from.labels
	labels.Timeout = C.GoString(to.timeout_name)
	if text := view(unsafe.Pointer(to.text), to.text_limit); len(text) > 0 {
		text[copy(text[:len(text)-1], labels.Sprintf("%v", from.err))] = 0
	}
	if to.kind, to.rank_count = C.HIER_ERROR_CLOSED, 0; fault.IsClosed(from.err) {
		return
	}
	f := fault.From(from.err, fault.NoRank)
	blamed := labels.Subset(f.Blamed()).Ranks
	to.kind, to.rank_count = errorKinds[f.Kind], C.int64_t(copy(intsAt(to.ranks, to.ranks_limit), blamed))
}
