//go:build linux && cgo

package main

// #include "hiercoll.h"
// static inline int64_t callSend(struct hier_network *n, int64_t *request, int to, int tag, void *data, int bytes) { return n->send(n, request, to, tag, data, bytes); }
// static inline int64_t callProbe(struct hier_network *n, int from, int tag) { return n->probe(n, from, tag); }
// static inline int64_t callReceive(struct hier_network *n, int from, int tag, void *into, int bytes) { return n->receive(n, from, tag, into, bytes); }
import "C"

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/setup"
)

//export hierOfferNetwork
func hierOfferNetwork(number, worldNumber C.hier_group, network *C.struct_hier_network) C.bool {
	var world *setup.Path
	if c := groupOf(worldNumber).comm; c != nil {
		world = c.Path()
	}
	g := groupOf(number)
	return C.bool(g.note(g.comm.Do(context.Background(), call.Init, func() error {
		return g.comm.Path().ConsiderLender(g.comm.Steps(), &lender{network: network}, world)
	})))
}

type lender struct{ network *C.struct_hier_network }

func (l *lender) Send(request *int64, to, tag int, data []byte) error {
	keepRoomForSignals()
	return errorOfMPI(C.callSend(l.network, (*C.int64_t)(request), C.int(to), C.int(tag), unsafe.Pointer(unsafe.SliceData(data)), C.int(len(data))))
}

func (l *lender) Probe(from, tag int) (int, error) {
	keepRoomForSignals()
	result := C.callProbe(l.network, C.int(from), C.int(tag))
	return int(result), errorOfMPI(result)
}

func (l *lender) Receive(from, tag int, into []byte) error {
	return errorOfMPI(C.callReceive(l.network, C.int(from), C.int(tag), unsafe.Pointer(unsafe.SliceData(into)), C.int(len(into))))
}

func errorOfMPI(result C.int64_t) error {
	if result < 0 {
		return fmt.Errorf("a message of MPI's failed with error code %d", -result)
	}
	return nil
}
