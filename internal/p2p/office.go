// Package p2p carries messages between the ranks of a communicator.
//
// A rank's Office is opened by its first message, or by the first knock of
// another rank. It keeps a link to each rank that it deals with (link.go): two
// rings inside a node, a Transport between nodes. Frames cross the links
// (frame.go). A short message goes at once, on credit, and a long one when its
// receive has begun (send.go, receive.go). A message to many is copied once to a
// board that the node shares, and crosses the network once for each node (board.go).
//
// One goroutine at a time drives an office. Mostly it is a caller that waits for
// its own Job; when there is none, a stand-in takes over (drive.go). The plainest
// messages inside a node need no job at all (express.go).
package p2p

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// Limits that users are told.
const (
	// EagerBytes is the longest message that may go before its receive has begun.
	EagerBytes = 64 << 10
	// WindowBytes bounds what one rank holds of another's messages, each counted with envelopeBytes more.
	WindowBytes = 1 << 20
	// MaxTargets bounds the ranks that one message goes to.
	MaxTargets = 1024

	envelopeBytes = 128
)

// Setup is what an office knows of its communicator.
type Setup struct {
	Group *control.Group
	Rank  int
	// NodeOf is equal for ranks that share memory.
	NodeOf []int
	// Dial returns the Transport of one link. It uses the provider named by whichever end wanted the link
	// first, since a rank can be asked for a link before it knows which its new communicator has.
	Dial    func(provider string, peer int) (inter.Transport, transport.Capabilities, error)
	Timeout time.Duration
	Log     *zap.Logger
	// Waiter is a fresh one, with the communicator's habits.
	Waiter wait.Waiter
}

// A Op is one message to send, or to receive.
type Op struct {
	Sends bool
	Peer  int
	// Others are more ranks to send to.
	Others []int
	Tag    int32
	Type   kernel.Type
	Data   []byte
}

// SendToAll returns the operation that sends data to each of some ranks, or none if there are none.
func SendToAll(t kernel.Type, data []byte, to []int) []Op {
	if len(to) == 0 {
		return nil
	}
	return []Op{{Sends: true, Peer: to[0], Others: slices.Clone(to[1:]), Type: t, Data: data}}
}

// Crossings is how often a part of some rank's crosses the network.
func (p *Op) Crossings(rank int, nodeOf []int) int {
	if !p.Sends {
		return 0
	}
	nodes := []int{nodeOf[rank], nodeOf[p.Peer]}
	for _, other := range p.Others {
		nodes = append(nodes, nodeOf[other])
	}
	slices.Sort(nodes)
	return len(slices.Compact(nodes)) - 1
}

// A Request is parts that are under way together.
type Request struct {
	endpoint  *Endpoint
	ctx       context.Context
	transfers []transfer
	left      int // transfers
	index     int // in office.jobs
	err       error

	done    chan struct{} // nil while only its own caller looks at it
	unwatch func() bool   // stops its context from waking the office
	awaited bool          // a goroutine waits for it
	idleTimer
}

// An Endpoint is one rank's end of a communicator's messages.
type Endpoint struct {
	Setup
	progressLock // who drives; the driver has the rest to itself

	block      controlBlock
	ringBytes  int
	provider   string
	links      map[int]*link // by rank
	all        []*link
	recent     *link // spares express the map
	connecting int   // links that are not up yet
	troubled   int   // links whose peer has gone, or seems to have

	requests      []*Request
	outgoing      []*transfer // sends that have frames to queue
	relayReceives []*transfer // receives that end once nothing is owed
	owed          int         // messages that this rank relays and has not finished with
	failure       error

	spareRequest  *Request
	spareEnvelope *envelope
	fastReceives  uint32 // receives
	lastCheck     time.Time
	awaiting      atomic.Pointer[[]int]

	bytesSent, messages atomic.Int64

	lifetime context.Context
	end      context.CancelFunc
	helpers  sync.WaitGroup
}

// Open returns an office, which runs until Stop. It does not call the group.
func Open(setup Setup) *Endpoint {
	o := &Endpoint{Setup: setup, links: map[int]*link{}}
	sharers := 0
	for _, node := range o.NodeOf {
		if node == o.NodeOf[o.Rank] {
			sharers++
		}
	}
	o.ringBytes = shm.RingBytes(sharers)
	o.Waiter.Monitor = (*monitor)(o)
	o.lifetime, o.end = context.WithCancel(context.Background())
	o.progressLock.init()
	o.helpers.Go(o.progressLoop)
	return o
}

// Do carries out parts, and returns when all are done. The provider is passed to Dial.
func (o *Endpoint) Do(ctx context.Context, provider string, ops ...Op) error {
	if o.lock(); len(ops) == 1 && o.tryFastPath(ctx, &ops[0]) {
		o.unlock()
		return nil
	}
	request := o.spareRequest
	if o.spareRequest = nil; request == nil {
		request = &Request{endpoint: o}
	}
	if o.submit(ctx, request, provider, ops); !o.await(request) {
		return request.err
	}
	err := request.err
	if err == nil && request.done == nil {
		clear(request.transfers)
		*request = Request{endpoint: o, transfers: request.transfers[:0]}
		o.spareRequest = request
	}
	o.unlock()
	return err
}

// DoInBackground is Do for a caller that must leave its core to the program. The progress goroutine does the work.
func (o *Endpoint) DoInBackground(ctx context.Context, provider string, ops ...Op) error {
	request := o.start(ctx, &Request{endpoint: o, done: make(chan struct{}), awaited: true}, provider, ops)
	<-request.Done()
	return request.err
}

// Start begins operations, and does not wait.
func (o *Endpoint) Start(ctx context.Context, provider string, ops ...Op) *Request {
	return o.start(ctx, &Request{endpoint: o, done: make(chan struct{})}, provider, ops)
}

func (o *Endpoint) start(ctx context.Context, request *Request, provider string, ops []Op) *Request {
	o.lock()
	if o.submit(ctx, request, provider, ops); request.left > 0 {
		o.watchContext(request)
	}
	// A short message loses less by waiting for the stand-in's next look than by waking it.
	urgent := request.left > 0 && (len(ops[0].Data) > EagerBytes || o.connecting > 0)
	if o.unlock(); urgent {
		signal(o.kick)
	}
	return request
}

// Wait returns the error of a job from Start, once it has ended.
func (j *Request) Wait() error {
	if o := j.endpoint; !j.hasEnded() {
		if o.lock(); o.await(j) {
			o.unlock()
		}
	}
	return j.err
}

// Test does what can be done at once, and reports whether the job has ended.
func (j *Request) Test() bool {
	if o := j.endpoint; !j.hasEnded() {
		o.lock()
		for j.left > 0 && o.progress(true) {
		}
		o.checkRequests(false)
		o.unlock()
	}
	return j.hasEnded()
}

// Done is closed when the job has ended.
func (j *Request) Done() <-chan struct{} {
	if !j.hasEnded() {
		signal(j.endpoint.kick)
	}
	return j.done
}

func (j *Request) hasEnded() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func (o *Endpoint) submit(ctx context.Context, request *Request, provider string, ops []Op) {
	o.provider = provider
	if o.readControlEvents(); o.failure == nil && ctx.Err() != nil {
		o.fail(fault.FromContext(ctx, o.Rank))
	}
	request.ctx, request.index, request.left = ctx, len(o.requests), len(ops)
	o.requests = append(o.requests, request)
	if o.failure != nil || len(ops) == 0 {
		o.finish(request, o.failure)
		return
	}
	request.transfers = slices.Grow(request.transfers, len(ops))[:len(ops)]
	for i := range ops {
		request.transfers[i].Op, request.transfers[i].request = ops[i], request
	}
	for i := 0; i < len(ops) && o.failure == nil; i++ {
		if t := &request.transfers[i]; t.Sends {
			o.beginSend(t)
		} else {
			o.beginReceive(t)
		}
	}
}

// complete ends a transfer, and its job with the last.
func (o *Endpoint) complete(t *transfer) {
	if o.failure != nil {
		return
	}
	for _, a := range t.addresses {
		a.link.users--
	}
	t.completed, t.request.moved = true, true
	if t.request.left--; t.request.left == 0 {
		o.finish(t.request, nil)
	}
}

func (o *Endpoint) finish(request *Request, err error) {
	last := o.requests[len(o.requests)-1]
	o.requests[request.index], last.index = last, request.index
	o.requests[len(o.requests)-1], o.requests = nil, o.requests[:len(o.requests)-1]
	if request.left, request.err = 0, err; request.unwatch != nil {
		request.unwatch()
	}
	if request.awaited && err == nil && o.awaiting.Load() != nil {
		o.awaiting.Store(nil)
	}
	if request.done != nil {
		close(request.done)
	}
}

// fail breaks the communicator for a cause that this rank has found.
func (o *Endpoint) fail(f *fault.Fault) {
	if o.failure == nil {
		o.Group.PublishOwn(f)
		o.failRequests(cmp.Or(o.Group.Revoked(), f))
	}
}

// failRequests ends every job, now and for good. No caller's buffer is touched again.
func (o *Endpoint) failRequests(cause error) {
	if o.failure == nil {
		o.failure = cause
	}
	for len(o.requests) > 0 {
		o.finish(o.requests[0], o.failure)
	}
}

// Sent counts the messages that went to other nodes, and their bytes.
func (o *Endpoint) Sent() (bytes, messages int64) { return o.bytesSent.Load(), o.messages.Load() }

// Awaited lists the ranks that some goroutine has been waiting for.
func (o *Endpoint) Awaited() []int {
	if ranks := o.awaiting.Load(); ranks != nil {
		return *ranks
	}
	return nil
}

// Stop ends every job with cause.
func (o *Endpoint) Stop(cause error) {
	o.lock()
	o.failure = cause
	o.failRequests(o.failure)
	o.unlock()
	o.end()
	o.helpers.Wait()
}

// Release closes the links of an office that has stopped.
func (o *Endpoint) Release() {
	o.lock()
	defer o.unlock()
	for _, l := range o.all {
		l.close()
	}
	o.setBell(wait.Bell{})
	o.block.close()
	o.links, o.all, o.recent, o.outgoing, o.relayReceives = nil, nil, nil, nil, nil
}
