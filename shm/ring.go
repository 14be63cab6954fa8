package shm

import (
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	ringCells = 128
	// InlineBytes is what fits in a cell, beside its stamp.
	InlineBytes = lineBytes - 16
	// A bulk that outgrows the core's own cache moves long messages a quarter faster, so
	// it is that large as long as a rank's rings to all of its node fit in bulkBudget.
	minBulk, maxBulk, bulkBudget = 256 << 10, 1 << 20, 4 << 20
	// minPiece and bulkPiece are the least and the most of a long body that one cell announces.
	// Write aims for a quarter, so that the reader copies one piece while the writer copies the next.
	minPiece  = 4 << 10
	bulkPiece = 64 << 10

	// Which of its two reasons to sleep a rank is woken for.
	forData, forRoom = 0, 1
)

// ringMemory carries a stream of bytes from one rank to another. The bulk follows it.
//
//	cells  the writer fills one and then stores its stamp; a short write is one cache line
//	read   the reader's count of the cells that it has finished with
//	bulk   the bytes that did not fit in their cells, in the same order
type ringMemory struct {
	cells [ringCells]cell
	read  flag
}

type cell struct {
	stamp        atomic.Uint64 // how many cells have been written, with this one
	inline, bulk uint32        // lengths
	data         [InlineBytes]byte
}

// RingBytes is the size of the memory for a ring on a node of so many ranks.
func RingBytes(ranks int) int {
	bulk := maxBulk
	for bulk > minBulk && bulk*ranks > bulkBudget {
		bulk /= 2
	}
	return raw.SizeOf[ringMemory]() + bulk
}

// A RingEnd is what the writer, or the reader, keeps of a ring. Neither ever waits.
type RingEnd struct {
	*ringMemory
	bulk         []byte // its length is a power of two
	peer         wait.Bell
	count, bytes uint64 // cells, and bulk bytes, so far

	// The writer's.
	knownRead uint64
	streamer  kernel.Streamer
	starts    [ringCells]uint64 // each cell's place in the bulk
	// The reader's: what is left of the current cell.
	restInline, restBulk []byte
}

// NewRingEnd returns one end of the zeroed ring in memory. Peer wakes the other.
func NewRingEnd(memory []byte, peer wait.Bell) *RingEnd {
	return &RingEnd{ringMemory: &raw.As[ringMemory](memory)[0], bulk: memory[raw.SizeOf[ringMemory]():], peer: peer}
}

// restOfBulk is the bulk from this end's place to where it wraps.
func (r *RingEnd) restOfBulk() []byte { return r.bulk[r.bytes&uint64(len(r.bulk)-1):] }

// Write adds head and then body to the stream, as far as there is room, and returns how many bytes it took.
func (r *RingEnd) Write(w *wait.Waiter, head, body []byte) (n int) {
	piece := min(max(minPiece, len(body)/4&^(lineBytes-1)), bulkPiece, len(r.bulk)/4)
	for len(head)+len(body) > 0 {
		inHead, inBody := min(len(head), InlineBytes), 0
		if inHead == len(head) {
			inBody = min(len(body), piece, len(r.restOfBulk()))
		}
		if isWritten := r.WriteCell(head[:inHead], body[:inBody]); !isWritten {
			w.OnLocal(forRoom, 0)
			return n
		}
		head, body, n = head[inHead:], body[inBody:], n+inHead+inBody
	}
	return n
}

// WriteCell adds head, of InlineBytes at most, and body as one cell, or reports that there is no room for that.
func (r *RingEnd) WriteCell(head, body []byte) bool {
	room, piece := r.restOfBulk(), 0
	if len(head)+len(body) > InlineBytes {
		piece = len(body)
	}
	if piece > len(room) {
		return false
	}
	if !r.hasRoom(piece) {
		r.knownRead = r.read.Load()
		if !r.hasRoom(piece) {
			return false
		}
	}
	if piece > 0 {
		r.streamer.Copy(room, body)
	}
	c := &r.cells[r.count%ringCells]
	copy(c.data[:], head)
	if piece == 0 {
		copy(c.data[len(head):], body)
	}
	c.inline, c.bulk = uint32(len(head)+len(body)-piece), uint32(piece)
	r.starts[r.count%ringCells] = r.bytes
	r.count, r.bytes = r.count+1, r.bytes+uint64(roundUp(piece, lineBytes))
	c.stamp.Store(r.count)
	r.peer.Ring(wait.LocalRank(forData))
	r.prefetchToWrite(piece)
	return true
}

// prefetchToWrite takes the lines that the next cell will use if it is as long as the last, so that its writer need not wait for them.
func (r *RingEnd) prefetchToWrite(piece int) {
	if room := r.restOfBulk(); piece <= min(prefetchBytes, len(room)) {
		sys.PrefetchToWrite(room[:piece])
	}
}

func (r *RingEnd) hasRoom(piece int) bool {
	unread := r.count - r.knownRead
	return unread == 0 || unread < ringCells && r.bytes+uint64(piece)-r.starts[r.knownRead%ringCells] <= uint64(len(r.bulk))
}

// Read fills into from the stream, as far as that has come, and returns how many bytes it gave.
func (r *RingEnd) Read(w *wait.Waiter, into []byte) (n int) {
	for n < len(into) {
		if len(r.restInline)+len(r.restBulk) == 0 {
			if !r.HasCell() {
				w.OnLocal(forData, 0)
				return n
			}
			r.restInline, r.restBulk = r.contents()
		}
		rest := &r.restInline
		if len(*rest) == 0 {
			rest = &r.restBulk
		}
		copied := min(len(into)-n, len(*rest))
		kernel.Copy(into[n:], (*rest)[:copied])
		n, *rest = n+copied, (*rest)[copied:]
		if len(r.restInline)+len(r.restBulk) == 0 {
			r.DropCell()
		}
	}
	return n
}

// HasCell reports whether the reader's current cell has been written.
func (r *RingEnd) HasCell() bool { return r.cells[r.count%ringCells].stamp.Load() > r.count }

// SpinForCell polls for the reader's current cell for as long as spinning pays, and reports whether it came.
// A short body of the expected length is fetched meanwhile, as an envelope's payload is.
func (r *RingEnd) SpinForCell(w *wait.Waiter, headBytes, bodyBytes int) bool {
	var body []byte
	if rest := r.restOfBulk(); headBytes+bodyBytes > InlineBytes && bodyBytes <= min(polledBytes, len(rest)) {
		body = rest[:bodyBytes]
	}
	return spinUntil(w, &r.cells[r.count%ringCells].stamp, r.count+1, body)
}

func (r *RingEnd) contents() (inline, bulk []byte) {
	c := &r.cells[r.count%ringCells]
	return c.data[:c.inline], r.restOfBulk()[:c.bulk]
}

// PeekCell returns what WriteCell was given for the current cell, which Read must not have begun.
func (r *RingEnd) PeekCell(headBytes int) (head, body []byte) {
	inline, bulk := r.contents()
	if len(bulk) > 0 {
		return inline[:headBytes], bulk
	}
	return inline[:headBytes], inline[headBytes:]
}

// DropCell gives the current cell back to the writer.
func (r *RingEnd) DropCell() {
	r.bytes += uint64(roundUp(int(r.cells[r.count%ringCells].bulk), lineBytes))
	r.count++
	r.read.Store(r.count)
	r.peer.Ring(wait.LocalRank(forRoom))
}
