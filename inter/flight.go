package inter

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
)

// A Chunk is one buffer for a Lane to take through an algorithm.
type Chunk struct {
	Problem
	Buffer []byte
	// Src, if not nil, is the node's input, which is then not in Buffer. That saves a copy, and leaves Buffer
	// alone until something is received. It is all of an Allreduce's input, or the node's part of a problem with a Stride.
	Src []byte
	// Dst, if not nil, gets an Allreduce's result. Buffer is then only where a device sends from and receives into.
	Dst []byte
}

// A flight is a chunk on its way through the steps.
type flight struct {
	Chunk
	moves          []move
	sent, received int // the steps whose send, and whose receive, is done
	isReady        bool
	kept           []byte // the payloads that outlast their steps

	// What moves were made for.
	algorithm *Algorithm
	problem   Problem
	isPacked  bool
}

// A move is a Step, with what follows from its place among the others.
type move struct {
	Step
	round int // the first step of its round
	// The span that is sent, or that is reduced into, has not been written yet. So it lies in Src, if there is one.
	sendsInput, reducesInput bool
	isResult                 bool // what it leaves in the span that it receives is final
	payload                  []byte
}

// load puts a chunk in the flight. Chunks mostly repeat their problem, and then keep the moves.
func (l *Lane) load(f *flight, c Chunk) {
	f.Chunk, f.sent, f.received, f.isReady, f.kept = c, 0, 0, false, f.kept[:0]
	isPacked := l.task.Codec != nil
	if f.algorithm != l.task.Algorithm || f.isPacked != isPacked || !c.equals(f.problem) {
		l.steps = l.task.Algorithm.Append(l.steps[:0], c.Problem)
		if len(l.steps) == 0 {
			l.steps = l.steps.send(nobody, Span{})
		}
		c.Starts = append(f.problem.Starts[:0], c.Starts...) // the caller may reuse its own
		f.algorithm, f.problem, f.isPacked = l.task.Algorithm, c.Problem, isPacked
		f.annotate(l.steps)
	}
	f.Starts = f.problem.Starts
}

// annotate makes the moves. It rests on what all the algorithms share: a node first reduces, and each span that it
// then sends or reduces is either untouched or part of the one that it reduced last. After that, it handles only results.
func (f *flight) annotate(steps Steps) {
	lastCombine := -1
	for i, step := range steps {
		if step.Use == Combine {
			lastCombine = i
		}
	}
	var reduced, reducedBefore Span
	var hasResults, hadResults bool // now, and before this round
	isOutside := func(s, of Span) bool { return s.Lo < of.Lo || s.Hi > of.Hi }
	f.moves = slices.Grow(f.moves[:0], len(steps))
	for i, step := range steps {
		m := move{Step: step, round: i, isResult: step.Use == Store || i == lastCombine}
		if step.Along {
			m.round = f.moves[i-1].round
		} else {
			reducedBefore, hadResults = reduced, hasResults
		}
		if f.isPacked && m.Use == Hold { // a packed payload is added as it is unpacked
			m.Use = Combine
		}
		m.sendsInput, m.reducesInput = !hadResults && isOutside(m.Send, reducedBefore), !hasResults && isOutside(m.Recv, reduced)
		if m.Recv.Len() > 0 && m.Use != Hold {
			reduced, hasResults = m.Recv, m.isResult
		}
		f.moves = append(f.moves, m)
	}
}

// span is a part of one of a chunk's buffers.
func (l *Lane) span(buffer []byte, s Span) []byte {
	return buffer[s.Lo*l.task.Reducer.InSize : s.Hi*l.task.Reducer.InSize]
}

// own is this node's present value of a span.
func (l *Lane) own(f *flight, s Span, isInput bool) []byte {
	switch {
	case !isInput || f.Src == nil || s.Len() == 0:
		return l.span(f.Buffer, s)
	case f.Kind == call.Allgather:
		return f.Src
	}
	return l.span(f.Src, s)
}

// keep returns room for a payload that lasts as long as the flight. Growing leaves the earlier ones where they are.
func (f *flight) keep(length int) []byte {
	start := (len(f.kept) + placeAlign - 1) / placeAlign * placeAlign
	if start+length > cap(f.kept) {
		f.kept = make([]byte, 0, 2*(start+length))
	}
	f.kept = f.kept[:start+length]
	return f.kept[start:]
}

// A cursor goes through the steps of all chunks, in the order in which their messages cross a link:
// batch by batch, within that round by round, and within that chunk by chunk. So while one chunk's answer
// is on its way, the rest of its batch keep the link busy. Every node takes this order, so no message needs a header.
type cursor struct{ batch, chunk, step int } // batch is its first chunk

func (l *Lane) advanceCursor(c *cursor, f *flight) {
	next := c.step + 1
	switch {
	case next < len(f.moves) && f.moves[next].Along:
		c.step = next
	case c.chunk+1 < min(c.batch+l.task.Batch, l.task.Chunks):
		c.chunk, c.step = c.chunk+1, f.moves[c.step].round
	case next < len(f.moves):
		c.chunk, c.step = c.batch, next
	default:
		*c = cursor{batch: c.chunk + 1, chunk: c.chunk + 1}
	}
}
