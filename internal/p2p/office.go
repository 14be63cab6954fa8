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
	// Dial returns the Transport of one link. The note is that of whichever end wanted the link first.
	Dial    func(note uint64) (inter.Transport, error)
	Timeout time.Duration
	Log     *zap.Logger
	// Waiter is a fresh one, with the communicator's habits.
	Waiter wait.Waiter
}

// A Part is one message to send, or to receive.
type Part struct {
	Sends bool
	Peer  int
	// Others are more ranks to send to.
	Others []int
	Tag    int32
	Type   kernel.Type
	Data   []byte
}

// Crossings is how often a part of some rank's crosses the network.
func (p *Part) Crossings(rank int, nodeOf []int) int {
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

// A Job is parts that are under way together.
type Job struct {
	office    *Office
	ctx       context.Context
	transfers []transfer
	left      int // transfers
	index     int // in office.jobs
	err       error

	done    chan struct{} // nil while only its own caller looks at it
	unwatch func() bool   // stops its context from waking the office
	awaited bool          // a goroutine waits for it
	patience
}

// An Office is one rank's end of a communicator's messages.
type Office struct {
	Setup
	turns // who drives; the driver has the rest to itself

	desk      desk
	ringBytes int
	note      uint64
	links     map[int]*link // by rank
	all       []*link
	recent    *link // spares express the map
	greeting  int   // links that are not up yet
	troubled  int   // links whose peer has gone, or seems to have

	jobs      []*Job
	outgoing  []*transfer // sends that have frames to queue
	lingering []*transfer // receives that end once nothing is owed
	owed      int         // messages that this rank relays and has not finished with
	failure   error

	spareJob    *Job
	spareLetter *letter
	expressed   uint32 // receives
	lastAudit   time.Time
	awaiting    atomic.Pointer[[]int]

	bytesSent, messages atomic.Int64

	lifetime context.Context
	end      context.CancelFunc
	helpers  sync.WaitGroup
}

// Open returns an office, which runs until Stop. It does not call the group.
func Open(setup Setup) *Office {
	o := &Office{Setup: setup, links: map[int]*link{}}
	sharers := 0
	for _, node := range o.NodeOf {
		if node == o.NodeOf[o.Rank] {
			sharers++
		}
	}
	o.ringBytes = shm.RingBytes(sharers)
	o.Waiter.Monitor = (*monitor)(o)
	o.lifetime, o.end = context.WithCancel(context.Background())
	o.turns.init()
	o.helpers.Go(o.standIn)
	return o
}

// Do carries out parts, and returns when all are done. The note is passed to Dial.
func (o *Office) Do(ctx context.Context, note uint64, parts ...Part) error {
	if o.lock(); len(parts) == 1 && o.express(ctx, &parts[0]) {
		o.unlock()
		return nil
	}
	job := o.spareJob
	if o.spareJob = nil; job == nil {
		job = &Job{office: o}
	}
	if o.submit(ctx, job, note, parts); !o.await(job) {
		return job.err
	}
	err := job.err
	if err == nil && job.done == nil {
		clear(job.transfers)
		*job = Job{office: o, transfers: job.transfers[:0]}
		o.spareJob = job
	}
	o.unlock()
	return err
}

// Start begins parts, and does not wait.
func (o *Office) Start(ctx context.Context, note uint64, parts ...Part) *Job {
	job := &Job{office: o, done: make(chan struct{})}
	o.lock()
	if o.submit(ctx, job, note, parts); job.left > 0 {
		o.watchContext(job)
	}
	// A short message loses less by waiting for the stand-in's next look than by waking it.
	urgent := job.left > 0 && (len(parts[0].Data) > EagerBytes || o.greeting > 0)
	if o.unlock(); urgent {
		signal(o.kick)
	}
	return job
}

// Wait returns the error of a job from Start, once it has ended.
func (j *Job) Wait() error {
	if o := j.office; !j.hasEnded() {
		if o.lock(); o.await(j) {
			o.unlock()
		}
	}
	return j.err
}

// Test does what can be done at once, and reports whether the job has ended.
func (j *Job) Test() bool {
	if o := j.office; !j.hasEnded() {
		o.lock()
		for j.left > 0 && o.turn(true) {
		}
		o.audit(false)
		o.unlock()
	}
	return j.hasEnded()
}

// Done is closed when the job has ended.
func (j *Job) Done() <-chan struct{} {
	if !j.hasEnded() {
		signal(j.office.kick)
	}
	return j.done
}

func (j *Job) hasEnded() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func (o *Office) submit(ctx context.Context, job *Job, note uint64, parts []Part) {
	o.note = note
	if o.heed(); o.failure == nil && ctx.Err() != nil {
		o.fail(fault.FromContext(ctx, o.Rank))
	}
	job.ctx, job.index, job.left = ctx, len(o.jobs), len(parts)
	o.jobs = append(o.jobs, job)
	if o.failure != nil || len(parts) == 0 {
		o.finish(job, o.failure)
		return
	}
	job.transfers = slices.Grow(job.transfers, len(parts))[:len(parts)]
	for i := range parts {
		job.transfers[i].Part, job.transfers[i].job = parts[i], job
	}
	for i := 0; i < len(parts) && o.failure == nil; i++ {
		if t := &job.transfers[i]; t.Sends {
			o.beginSend(t)
		} else {
			o.beginReceive(t)
		}
	}
}

// complete ends a transfer, and its job with the last.
func (o *Office) complete(t *transfer) {
	if o.failure != nil {
		return
	}
	for _, a := range t.addresses {
		a.link.users--
	}
	t.completed, t.job.moved = true, true
	if t.job.left--; t.job.left == 0 {
		o.finish(t.job, nil)
	}
}

func (o *Office) finish(job *Job, err error) {
	last := o.jobs[len(o.jobs)-1]
	o.jobs[job.index], last.index = last, job.index
	o.jobs[len(o.jobs)-1], o.jobs = nil, o.jobs[:len(o.jobs)-1]
	if job.left, job.err = 0, err; job.unwatch != nil {
		job.unwatch()
	}
	if job.awaited && err == nil && o.awaiting.Load() != nil {
		o.awaiting.Store(nil)
	}
	if job.done != nil {
		close(job.done)
	}
}

// fail breaks the communicator for a cause that this rank has found.
func (o *Office) fail(f *fault.Fault) {
	if o.failure == nil {
		o.Group.PublishOwn(f)
		o.abandon(cmp.Or(o.Group.Breach(), f))
	}
}

// abandon ends every job, now and for good. No caller's buffer is touched again.
func (o *Office) abandon(cause error) {
	if o.failure == nil {
		o.failure = cause
	}
	for len(o.jobs) > 0 {
		o.finish(o.jobs[0], o.failure)
	}
}

// Sent counts the messages that went to other nodes, and their bytes.
func (o *Office) Sent() (bytes, messages int64) { return o.bytesSent.Load(), o.messages.Load() }

// Awaited lists the ranks that some goroutine has been waiting for.
func (o *Office) Awaited() []int {
	if ranks := o.awaiting.Load(); ranks != nil {
		return *ranks
	}
	return nil
}

// Stop ends every job with cause.
func (o *Office) Stop(cause error) {
	o.lock()
	o.failure = cause
	o.abandon(o.failure)
	o.unlock()
	o.end()
	o.helpers.Wait()
}

// Release closes the links of an office that has stopped.
func (o *Office) Release() {
	o.lock()
	defer o.unlock()
	for _, l := range o.all {
		l.close()
	}
	o.setBell(wait.Bell{})
	o.desk.close()
	o.links, o.all, o.recent, o.outgoing, o.lingering = nil, nil, nil, nil, nil
}
