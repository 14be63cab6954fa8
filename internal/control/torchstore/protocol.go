// Package torchstore speaks the protocol of PyTorch's TCPStore, through which its ranks find each other.
// The client serves a Go program under torchrun, and the server a PyTorch script under `hiercoll run`.
package torchstore

import "encoding/binary"

// A request is a query and its arguments, in host byte order. A string follows its length, and a list its count.
// The numbers are those of TCPStoreBackend.hpp.
const (
	validate = iota
	set
	compareSet
	get
	add
	check
	wait
	numKeys
	deleteKey
	appendTo
	multiGet
	multiSet
	cancelWait
	ping
	queuePush
	queuePop
	queueLen
	listKeys
	barrier
)

const (
	magic                     = 0x3C85F7CE
	ready, notReady           = 0, 1
	stopWaiting, waitCanceled = 0, 1
)

var order = binary.NativeEndian

func appendNumber(b []byte, n int) []byte { return order.AppendUint64(b, uint64(n)) }

func appendString(b []byte, s string) []byte { return append(appendNumber(b, len(s)), s...) }

// A reader takes arguments from the bytes that have come so far. Once those run out, it gives zeros.
type reader struct {
	rest    []byte
	isShort bool
}

func (r *reader) take(n int) []byte {
	if r.isShort = r.isShort || n < 0 || n > len(r.rest); r.isShort {
		return make([]byte, 8)
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *reader) number() int { return int(order.Uint64(r.take(8))) }

func (r *reader) strings(count int) (all []string) {
	for len(all) < count && !r.isShort {
		all = append(all, string(r.take(r.number())))
	}
	return all
}
