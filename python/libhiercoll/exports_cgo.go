//go:build linux && cgo

package main

// extern char **environ;
import "C"

import (
	"context"
	"errors"
	"structs"
	"time"
	"unsafe"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

func view(address unsafe.Pointer, length int) []byte { return unsafe.Slice((*byte)(address), length) }

//export hierOpen
func hierOpen(rank, size int, timeout *C.char) int64 {
	var environ []string
	for entry := C.environ; entry != nil && *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(entry))) {
		environ = append(environ, C.GoString(*entry))
	}
	refreshSettings(environ)
	return open(rank, size, C.GoString(timeout))
}

// hierJoined waits a little for Init, and reports whether it has ended.
//
//export hierJoined
func hierJoined(number int64, milliseconds int) bool {
	select {
	case <-find(number).joined:
		return true
	case <-time.After(time.Duration(milliseconds) * time.Millisecond):
		return false
	}
}

//export hierGetRootInfo
func hierGetRootInfo(number int64, into unsafe.Pointer, limit int) int {
	return copy(view(into, limit), find(number).store.get())
}

//export hierSetRootInfo
func hierSetRootInfo(number int64, info *C.char) { find(number).store.set(C.GoString(info)) }

//export hierFailure
func hierFailure(number int64, into unsafe.Pointer, limit int) int {
	if err := find(number).failure.Load(); err != nil {
		return copy(view(into, limit), (*err).Error())
	}
	return 0
}

// hierRun makes a call on the caller's own thread: waking another would cost more than a small call does.
//
//export hierRun
func hierRun(number int64, kind, dtype, op, root int, dst unsafe.Pointer, dstLength int, src unsafe.Pointer, srcLength int) (ok bool) {
	g := find(number)
	g.begin()
	defer g.end()
	return g.run(step{kind: kind, dtype: dtype, op: op, root: root, dst: dst, dstLength: dstLength, src: src, srcLength: srcLength})
}

// hierRunAll makes the calls of an array of steps, with no other thread's between them.
//
//export hierRunAll
func hierRunAll(number int64, steps unsafe.Pointer, count int) (ok bool) {
	g := find(number)
	g.begin()
	defer g.end()
	for _, s := range unsafe.Slice((*step)(steps), count) {
		if !g.run(s) {
			return false
		}
	}
	return true
}

// A step is Python's Call: eight numbers of 64 bits.
type step struct {
	_                     structs.HostLayout
	kind, dtype, op, root int
	dst                   unsafe.Pointer
	dstLength             int
	src                   unsafe.Pointer
	srcLength             int
}

func (g *group) run(s step) (ok bool) {
	args := call.Args{Kind: call.Kind(s.kind), Type: kernel.Type(s.dtype), Op: kernel.Op(s.op), Root: s.root, Dst: view(s.dst, s.dstLength), Src: view(s.src, s.srcLength)}
	if args.Kind == call.Bcast {
		args.Src = args.Dst
	}
	return g.note(g.comm.Run(context.Background(), &args))
}

// hierExchange is AlltoallV. Its lengths are bytes: each rank's in dst, and then each rank's in src.
//
//export hierExchange
func hierExchange(number int64, lengths unsafe.Pointer, dtype int, dst unsafe.Pointer, dstLength int, src unsafe.Pointer, srcLength int) (ok bool) {
	g := find(number)
	g.begin()
	defer g.end()
	t, size := kernel.Type(dtype), g.comm.Size()
	counts := make([]int, 2*size)
	for i, length := range unsafe.Slice((*int64)(lengths), len(counts)) {
		counts[i] = t.Count(int(length))
	}
	return g.note(g.comm.Run(context.Background(), &call.Args{
		Kind: call.AlltoallV, Type: t, Dst: view(dst, dstLength), DstCounts: counts[:size], Src: view(src, srcLength), SrcCounts: counts[size:],
	}))
}

//export hierCurrent
func hierCurrent(number int64) int64 { return find(number).current.Load() }

//export hierAbort
func hierAbort(number int64, cause *C.char) { find(number).comm.Abort(errors.New(C.GoString(cause))) }

//export hierClose
func hierClose(number int64) { closeGroup(number) }
