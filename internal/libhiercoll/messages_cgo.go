//go:build linux && cgo

package main

// #include "hiercoll.h"
import "C"

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

// A request is a *comm.Request or a *gpuMessage.
type request interface {
	Done() <-chan struct{}
	Test() (done bool, err error)
	Wait() error
	Received() (source, count int)
}

// messages holds requests by number until the caller forgets them, which may be after their group is closed.
var (
	messages    sync.Map
	lastMessage atomic.Int64
)

//export hierStartMessage
func hierStartMessage(number C.hier_group, sends C.bool, peer, tag, dtype C.int64_t, address unsafe.Pointer, bytes, device C.int64_t, stream C.uintptr_t) C.int64_t {
	message := C.int64_t(lastMessage.Add(1))
	kind, op := call.Recv, p2p.Op{Sends: bool(sends), Peer: int(peer), Type: types[dtype]}
	if sends {
		kind = call.Send
	} else {
		op.Status = new(p2p.Status)
	}
	if peer < 0 {
		op.Peer = p2p.AnySource
	}
	if g := groupOf(number); device < 0 {
		op.Data = view(address, bytes)
		messages.Store(message, g.comm.StartMessage(context.Background(), kind, int(tag), op))
	} else {
		m := gpucall.Message{Sends: op.Sends, Peer: op.Peer, Tag: int(tag), Data: span(uintptr(address), bytes, op.Type)}
		messages.Store(message, g.startOnGPU(kind, m, int(device), cuda.Stream(stream)))
	}
	return message
}

//export hierAwaitMessage
func hierAwaitMessage(number C.hier_group, message, limit C.int64_t) C.int64_t {
	value, known := messages.Load(message)
	if !known {
		return C.HIER_SUCCEEDED // another thread has seen it end, and has its outcome
	}
	r := value.(request)
	// With no limit, go straight to Wait: it moves the data on the caller's thread, which is faster than being woken through Done.
	if limit >= 0 && !endsWithin(r, microseconds(limit)) {
		return C.HIER_UNDER_WAY
	}
	err := r.Wait()
	if ok := groupOf(number).note(err); !ok {
		return C.HIER_FAILED
	}
	return C.HIER_SUCCEEDED
}

func endsWithin(r request, limit time.Duration) bool {
	if done, _ := r.Test(); done || limit == 0 {
		return done
	}
	select {
	case <-r.Done():
		return true
	case <-time.After(limit):
		return false
	}
}

//export hierForgetMessage
func hierForgetMessage(message C.int64_t) C.int64_t {
	value, known := messages.LoadAndDelete(message)
	if !known {
		return -1
	}
	source, _ := value.(request).Received()
	return C.int64_t(source)
}
