package inter

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Task is some chunks for a Lane to take through one algorithm. All nodes give the same, apart from the Source.
type Task struct {
	Algorithm *Algorithm
	// Order, if not nil, is the algorithm whose bits Pairwise and AllPairs must give. If nil, they sum in order of node.
	Order   *Algorithm
	Reducer *kernel.Reducer
	// Codec, if not nil, packs the elements of a sum for the network. An Allreduce must then use Ring or Pairwise.
	Codec *kernel.Codec

	Source Source
	Chunks int
	// Batch is how many chunks take each round together: see cursor. The Source must be able to have so many ready at once.
	Batch int
}

// A Source has the chunks of a Task.
type Source interface {
	// Chunk may be asked for one that is not ready.
	Chunk(index int) Chunk
	// IsReady reports whether the lane may touch a chunk's buffers. If not, it has told the Waiter what to sleep on.
	IsReady(index int) bool
}

// A Lane carries out one Task at a time, among one leader of each node. Its sends (send.go) and
// its receives (receive.go) each go on at their own pace, and wait for each other only where the data requires it.
type Lane struct {
	transport Transport
	leaders   []int // a rank for each node
	meter     *kernel.Meter
	combine   func(target, payload []byte) error // see SetCombine
	lookahead *lookahead                         // nil unless LookAhead has succeeded

	task  Task
	ahead *lookahead // nil if the task does not use it
	// In a signature exchange every message starts with the signature, and is sent even if it has no data.
	signed    bool
	signature [1]call.Signature

	flights      []flight // a ring of the chunks from done to loaded
	done, loaded int
	sending      transfer
	receiving    transfer

	// These are kept to save allocating.
	outbox, inbox []byte
	steps         Steps
	terms         [][]byte
	dsts, srcs    [2][]byte
}

// A transfer is where the sends, or the receives, have got to.
type transfer struct {
	cursor
	begun       bool
	whole, rest []byte // of the cursor's message
}

// NewLane returns the lane of the given leaders. In a dry run, which meter.Dry marks, transport may be nil.
func NewLane(transport Transport, leaders []int, meter *kernel.Meter) *Lane {
	return &Lane{transport: transport, leaders: leaders, meter: meter}
}

// Close closes the lane's transport.
func (l *Lane) Close() { l.transport.Close() }

// SetInbox has the lane receive what it reduces into memory of the transport's
// choosing, which a device can write to. A step that needs more uses Go's.
func (l *Lane) SetInbox(memory []byte) { l.inbox = memory[:0:len(memory)] }

// SetCombine leaves the reducing of a payload into its target to the caller, so that the lane touches no data. The
// inbox must then be as long as any buffer, and neither Open nor an algorithm that holds payloads may be used.
func (l *Lane) SetCombine(combine func(target, payload []byte) error) { l.combine = combine }

// Begin starts a Task.
func (l *Lane) Begin(t Task) {
	l.task, l.signed = t, false
	l.done, l.loaded, l.sending, l.receiving = 0, 0, transfer{}, transfer{}
	l.flights = slices.Grow(l.flights[:0], t.Batch+1)[:t.Batch+1] // so a batch can begin before the last has ended
	if l.ahead = nil; l.lookahead != nil && t.Codec == nil {      // packed messages lie in Go's memory, which a device cannot reach
		l.ahead, l.lookahead.cursor = l.lookahead, cursor{}
	}
}

// Start begins a Task of one chunk.
func (l *Lane) Start(a *Algorithm, p Problem, buffer []byte, reducer *kernel.Reducer) {
	l.Begin(Task{Algorithm: a, Reducer: reducer, Chunks: 1, Batch: 1})
	l.load(&l.flights[0], Chunk{Problem: p, Buffer: buffer})
	l.loaded, l.flights[0].isReady = 1, true
}

// Open begins a call's signature exchange, on which buffer is piggybacked. It finishes only if all
// nodes have the same signature. The algorithm is RecursiveDoubling or AllPairs, and both give the same bits.
func (l *Lane) Open(signature call.Signature, a *Algorithm, p Problem, buffer []byte, reducer *kernel.Reducer) {
	l.Start(a, p, buffer, reducer)
	l.signed, l.signature[0], l.task.Order = true, signature, RecursiveDoubling
}

// Done counts the Task's chunks that hold their results. They finish in order.
func (l *Lane) Done() int { return l.done }

// Busy reports whether chunks are left.
func (l *Lane) Busy() bool { return l.done < l.task.Chunks }

// IsSending reports whether sends are left.
func (l *Lane) IsSending() bool { return l.sending.chunk < l.task.Chunks }

// Advance does what can be done without waiting, until a chunk is done, and reports whether that was anything.
func (l *Lane) Advance(w *wait.Waiter) (moved bool, err error) {
	for isFull := false; l.Busy(); {
		if err := l.announce(); err != nil {
			return moved, err
		}
		if !isFull {
			sent, err := l.Send(w)
			if moved, isFull = moved || sent, l.sending.begun; err != nil {
				return moved, err
			}
		}
		if l.land() {
			return true, nil
		}
		before := l.receiving.cursor
		received, err := l.receive(w)
		if moved = moved || received; err != nil || l.receiving.cursor == before {
			return moved, err
		}
	}
	return moved, nil
}

// Finish waits until no chunks are left.
func (l *Lane) Finish(w *wait.Waiter) error { return l.advanceWhile(w, (*Lane).Busy) }

// Flush waits until no sends are left.
func (l *Lane) Flush(w *wait.Waiter) error { return l.advanceWhile(w, (*Lane).IsSending) }

func (l *Lane) advanceWhile(w *wait.Waiter, goesOn func(*Lane) bool) error {
	for {
		moved, err := l.Advance(w)
		if err != nil {
			return err
		}
		if !goesOn(l) {
			w.Moved()
			return nil
		}
		if err := w.Turn(moved); err != nil {
			return err
		}
	}
}

// flight returns a chunk's flight, or nil if there is no such chunk or no room for it yet.
func (l *Lane) flight(chunk int) *flight {
	f := &l.flights[chunk%len(l.flights)]
	if chunk == l.loaded {
		if chunk == l.task.Chunks || chunk-l.done == len(l.flights) {
			return nil
		}
		l.load(f, l.task.Source.Chunk(chunk))
		l.loaded++
	}
	return f
}

func (l *Lane) isReady(f *flight, chunk int) bool {
	f.isReady = f.isReady || l.task.Source.IsReady(chunk)
	return f.isReady
}

// land ends the oldest flight if all its steps are done, and reports whether they were.
func (l *Lane) land() bool {
	f := l.flight(l.done)
	if min(f.sent, f.received) < len(f.moves) || !l.isReady(f, l.done) {
		return false
	}
	l.done++
	f.Chunk, l.dsts, l.srcs = Chunk{}, [2][]byte{}, [2][]byte{} // these may be the program's memory
	clear(l.terms)
	return true
}

func grown(b []byte, length int) []byte { return slices.Grow(b[:0], length)[:length] }
