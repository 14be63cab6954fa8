// Package p2p carries messages between the ranks of a communicator.
//
// A rank's Endpoint is opened by its first message, or by the first connect request of
// another rank. It keeps a link to each rank that it exchanges messages with (link.go): two rings in
// shared memory inside a node, a Transport between nodes (pipe.go). Frames cross the links (frame.go).
//
// A short message is sent eagerly, as long as the sender has credit. A long one goes by rendezvous: the
// sender sends an RTS, and the data once the receiver has answered with a CTS (send.go, receive.go).
// Messages are matched to receives by tag, in the order sent (match.go, anysource.go). A message to many ranks is copied
// once to bounce buffers that the node shares, and crosses the network once for each node (multicast.go).
//
// One goroutine at a time makes progress on an Endpoint. Mostly it is a caller that waits for its
// own Request; when there is none, the progress goroutine takes over (progress.go). The plainest
// messages inside a node need no Request at all (fastpath.go).
package p2p

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// Limits that users are told.
const (
	// EagerBytes is the longest message that may go before its receive has begun.
	EagerBytes = 64 << 10
	// A rank may send eagerly while the receiver holds less than WindowBytes of its messages, each counted with envelopeBytes more.
	WindowBytes = 1 << 20
	// MaxTargets bounds the ranks that one message goes to.
	MaxTargets = 1024

	envelopeBytes  = 128
	maxWindowBytes = 16 << 20
	// windowBudget bounds a rank's windows together, unless each is only WindowBytes.
	windowBudget = 128 << 20
)

// EagerLimit is EagerBytes for a link between hosts. It grows with what the link
// holds, since a sender that waits for an answer leaves it empty for a round trip.
func EagerLimit(link plan.Link) int {
	return min(max(EagerBytes, 4*link.BytesIn(link.RoundTrip)), pieceBytes)
}

// windowFor is WindowBytes for one of a rank's links to so many peers on other hosts.
func windowFor(link plan.Link, peers int) int {
	return max(WindowBytes, min(4*link.BytesIn(link.RoundTrip), maxWindowBytes, windowBudget/max(1, peers)))
}

// Setup is what an Endpoint knows of its communicator.
type Setup struct {
	Group *control.Group
	Rank  int
	// NodeOf is equal for ranks that share memory.
	NodeOf []int
	// Dial returns the Transport of one link. It uses the provider named by whichever end wanted the link
	// first, since a rank can be asked for a link before it knows which its new communicator has.
	Dial func(provider string, peer int) (Connection, error)
	// Waiter is a fresh one, with the communicator's backoff policy.
	Waiter wait.Waiter
}

// A Connection is the way to one rank of another node.
type Connection struct {
	inter.Transport
	JoinBytes int // see transport.Capabilities
	Link      plan.Link
	Peers     int // how many such connections either end may have
}

// An Op is one message to send, or to receive.
type Op struct {
	Sends bool
	Peer  int
	// Others are more ranks to send to.
	Others []int
	Tag    int64
	Type   kernel.Type
	Data   []byte
	// Status, if not nil, is told of a receive's message, which may then be shorter than Data.
	Status *Status
	// Subject, if not nil, words the program's message of which this is one step, for errors.
	Subject phrase.Phraser
}

// SendToAll returns the operation that sends data to each of some ranks, or none if there are none.
func SendToAll(t kernel.Type, data []byte, to []int) []Op {
	if len(to) == 0 {
		return nil
	}
	return []Op{{Sends: true, Peer: to[0], Others: slices.Clone(to[1:]), Type: t, Data: data}}
}

// Crossings is how often the operation, made by some rank, crosses the network.
func (op *Op) Crossings(rank int, nodeOf []int) int {
	if !op.Sends {
		return 0
	}
	nodes := []int{nodeOf[rank], nodeOf[op.Peer]}
	for _, other := range op.Others {
		nodes = append(nodes, nodeOf[other])
	}
	slices.Sort(nodes)
	return len(slices.Compact(nodes)) - 1
}

// An Endpoint is one rank's end of a communicator's messages.
type Endpoint struct {
	Setup
	progressLock // its holder has the rest to itself

	block      controlBlock
	ringBytes  int // of the next ring, while ringBudget lasts
	ringsMade  int // bytes
	provider   string
	links      map[int]*link // by rank
	all        []*link
	anyone     link   // holds the receives from AnySource until they are matched; it is not among all
	arrivals   uint64 // counts the messages that have come
	recent     *link  // spares the fast path the map
	connecting int    // links that are not up yet
	troubled   int    // links whose peer has gone, and that may still hold its last bytes

	requests      []*Request
	transfers     uint64          // how many have begun
	ready         queue[transfer] // sends that may have a frame to queue
	needBuffer    queue[transfer] // sends to many that wait for a bounce buffer
	relayReceives []*transfer     // receives that end once nothing is owed
	owed          int             // messages that this rank relays and has not finished with
	failure       error

	spareRequest  *Request
	spareEnvelope *envelope
	fastReceives  uint32

	wait        failure.Wait
	stalled     *Request       // the one that wait follows
	stopwatch   wait.Stopwatch // since the last look at the timeouts
	sinceCheck  time.Duration
	callsBefore uint64 // the Detector's CallCount at that look
	canceledMu  sync.Mutex
	canceled    []*Request // whose contexts may have ended

	bytesSent, messages atomic.Int64

	lifetime context.Context
	end      context.CancelFunc
	helpers  sync.WaitGroup
}

// Open returns an Endpoint, which runs until Stop. It does not call the group.
func Open(setup Setup) *Endpoint {
	e := &Endpoint{Setup: setup, links: map[int]*link{}, wait: failure.Wait{Detector: setup.Group.Failures}}
	e.anyone.rank = AnySource
	sharers := 0
	for _, node := range e.NodeOf {
		if node == e.NodeOf[e.Rank] {
			sharers++
		}
	}
	e.ringBytes = shm.RingBytes(sharers)
	e.Waiter.Monitor = (*monitor)(e)
	e.lifetime, e.end = context.WithCancel(context.Background())
	e.progressLock.init()
	e.helpers.Go(e.progressLoop)
	return e
}

// Sent counts the messages that went to other nodes, and their bytes.
func (e *Endpoint) Sent() (bytes, messages int64) { return e.bytesSent.Load(), e.messages.Load() }

// Stop ends every request with cause.
func (e *Endpoint) Stop(cause error) {
	e.lock()
	e.failure = cause
	e.failRequests(e.failure)
	e.unlock()
	e.end()
	e.helpers.Wait()
}

// Release closes the links of an Endpoint that has stopped.
func (e *Endpoint) Release() {
	e.lock()
	defer e.unlock()
	for _, l := range e.all {
		l.close()
	}
	e.setBell(wait.Bell{})
	e.block.close()
	e.links, e.all, e.recent, e.relayReceives = nil, nil, nil, nil
	e.ready, e.needBuffer, e.anyone = queue[transfer]{}, queue[transfer]{}, link{rank: AnySource}
}
