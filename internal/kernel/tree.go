package kernel

import "math/bits"

// treeBlock is the elements that go through a whole tree at once, so that its partial results stay in cache.
const treeBlock = 2048

// A shape says how a Reducer's sources make up the tree over all ranks, in which
// each range of ranks is split at the largest power of two inside it:
//
//	((0 + 1) + (2 + 3)) + (4 + 5)
type shape struct {
	ordered bool
	// starts has the first rank of each source, and then the end. Nil is one rank each.
	starts  []int
	op      Op
	in, out Type
	divisor int
}

// NewTree is New for a Reducer that a Meter applies in the order of the tree. Each
// source must be a whole subtree, unless there are only two. See shape for starts.
func NewTree(op Op, in, out Type, divisor int, starts []int) Reducer {
	r := New(op, in, out, divisor)
	r.shape = shape{true, starts, op, in, out, divisor}
	return r
}

// Split returns where the tree divides the ranks from..to.
func Split(from, to int) int { return from + 1<<(bits.Len(uint(to-from-1))-1) }

// isFold reports whether the tree over so many sources adds them from left to right.
func (s *shape) isFold(sources int) bool {
	return !s.ordered || sources <= 2 || sources == 3 && s.starts == nil
}

// split returns the first source of the right half of the sources lo..hi.
func (s *shape) split(lo, hi int) int {
	if s.starts == nil {
		return Split(lo, hi)
	}
	mid, rank := lo+1, Split(s.starts[lo], s.starts[hi])
	for s.starts[mid] < rank {
		mid++
	}
	return mid
}

// A treeReducer reduces sources in the order of a shape, one block of elements at a time.
type treeReducer struct {
	*shape
	leaves, inner, top Reducer
	srcs               [][]byte
	at, length         int      // the block
	partials           [][]byte // one for each depth
	arguments          [][]byte
}

func (r *treeReducer) apply(s *shape, dsts, srcs [][]byte) {
	partial := s.in
	if partial.IsHalf() {
		partial = Float32
	}
	r.shape, r.srcs = s, srcs
	r.leaves, r.inner, r.top = New(s.op, s.in, partial, 1), New(s.op, partial, partial, 1), New(s.op, partial, s.out, s.divisor)
	count, mid := s.in.Count(len(srcs[0])), s.split(0, len(srcs))
	for r.at = 0; r.at < count; r.at += treeBlock {
		r.length = min(treeBlock, count-r.at)
		left, right := r.subtree(0, mid, 0), r.subtree(mid, len(srcs), 1)
		r.arguments = append(r.arguments[:0], left, right)
		for _, dst := range dsts {
			r.arguments = append(r.arguments, r.block(dst, s.out))
		}
		r.top.Apply(r.arguments[2:], r.arguments[:2])
	}
	r.srcs = nil
	clear(r.arguments[:cap(r.arguments)])
}

func (r *treeReducer) block(buffer []byte, t Type) []byte {
	return buffer[r.at*t.Size():][:r.length*t.Size()]
}

// subtree returns the partial result of the sources lo..hi. It may use the buffers from depth on.
func (r *treeReducer) subtree(lo, hi, depth int) []byte {
	if hi-lo == 1 && !r.in.IsHalf() {
		return r.block(r.srcs[lo], r.in)
	}
	for len(r.partials) <= depth {
		r.partials = append(r.partials, make([]byte, treeBlock*Complex128.Size()))
	}
	result, reducer := r.partials[depth][:r.length*r.inner.InSize], &r.leaves
	if hi-lo > 2 {
		mid := r.split(lo, hi)
		left, right := r.subtree(lo, mid, depth), r.subtree(mid, hi, depth+1)
		r.arguments, reducer = append(r.arguments[:0], result, left, right), &r.inner
	} else {
		r.arguments = append(r.arguments[:0], result)
		for _, src := range r.srcs[lo:hi] {
			r.arguments = append(r.arguments, r.block(src, r.in))
		}
	}
	reducer.Apply(r.arguments[:1], r.arguments[1:])
	return result
}
