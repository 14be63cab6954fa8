package p2p

import (
	"structs"

	"github.com/hiercoll/hiercoll/internal/kernel"
)

// The kinds of frame. Every frame to another node is one that its reader waits
// for: a socket that is closed with bytes unread drops those that it has yet to send.
type kind uint8

const (
	hello          kind = iota // opens a link; no message goes before the peer's has come
	eagerData                  // a message that goes on credit
	rts                        // announces any other message
	cts                        // answers an RTS, once its receive has begun
	rendezvousData             // the next bytes of a message that has had its CTS
	creditRequest              // asks for a creditGrant
	creditGrant                // brings credit, as any frame does
	bufferFree                 // the writer has finished with one of the reader's bounce buffers
	relayed                    // a message has been passed on to all its targets
)

// A route says where a frame's body is.
type route uint8

const (
	inline         route = iota // after the header
	inBounceBuffer              // in one of the writer's bounce buffers
	toRelay                     // after the header and a list of targets on the reader's node
)

// A header starts every frame. It crosses links as it lies in memory.
type header struct {
	_      structs.HostLayout
	length int64 // of the whole message
	tag    int64
	origin int32  // the message's sender, who is not the writer of a relayed frame
	seq    uint32 // counts the messages from the origin to the reader, whichever way they came
	freed  uint32 // counts the credit that the writer has given back to the reader
	bytes  uint32 // in the body

	targets uint16
	kind    kind
	route   route
	typ     kernel.Type
	buffer  uint8
	last    bool // no more of the message follows
}

// A target is a rank that a relay passes a message to.
type target struct {
	_    structs.HostLayout
	rank int32
	seq  uint32
}

// A frame waits in a link's queue. The last three fields, where not nil, wait for it to be written.
type frame struct {
	header
	list []target
	body []byte

	address *address
	source  *bounceBuffer
	relay   *relay
}
