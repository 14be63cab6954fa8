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

// A climber takes blocks of elements up a tree.
type climber struct {
	*shape
	leaves, inner, top Reducer
	srcs               [][]byte
	at, length         int      // the block
	partials           [][]byte // one for each depth
	arguments          [][]byte
}

func (c *climber) apply(s *shape, dsts, srcs [][]byte) {
	partial := s.in
	if partial.IsHalf() {
		partial = Float32
	}
	c.shape, c.srcs = s, srcs
	c.leaves, c.inner, c.top = New(s.op, s.in, partial, 1), New(s.op, partial, partial, 1), New(s.op, partial, s.out, s.divisor)
	count, mid := s.in.Count(len(srcs[0])), s.split(0, len(srcs))
	for c.at = 0; c.at < count; c.at += treeBlock {
		c.length = min(treeBlock, count-c.at)
		left, right := c.subtree(0, mid, 0), c.subtree(mid, len(srcs), 1)
		c.arguments = append(c.arguments[:0], left, right)
		for _, dst := range dsts {
			c.arguments = append(c.arguments, c.block(dst, s.out))
		}
		c.top.Apply(c.arguments[2:], c.arguments[:2])
	}
	c.srcs = nil
	clear(c.arguments[:cap(c.arguments)])
}

func (c *climber) block(buffer []byte, t Type) []byte {
	return buffer[c.at*t.Size():][:c.length*t.Size()]
}

// subtree returns the partial result of the sources lo..hi. It may use the buffers from depth on.
func (c *climber) subtree(lo, hi, depth int) []byte {
	if hi-lo == 1 && !c.in.IsHalf() {
		return c.block(c.srcs[lo], c.in)
	}
	for len(c.partials) <= depth {
		c.partials = append(c.partials, make([]byte, treeBlock*Complex128.Size()))
	}
	result, reducer := c.partials[depth][:c.length*c.inner.InSize], &c.leaves
	if hi-lo > 2 {
		mid := c.split(lo, hi)
		left, right := c.subtree(lo, mid, depth), c.subtree(mid, hi, depth+1)
		c.arguments, reducer = append(c.arguments[:0], result, left, right), &c.inner
	} else {
		c.arguments = append(c.arguments[:0], result)
		for _, src := range c.srcs[lo:hi] {
			c.arguments = append(c.arguments, c.block(src, c.in))
		}
	}
	reducer.Apply(c.arguments[:1], c.arguments[1:])
	return result
}
