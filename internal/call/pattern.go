package call

// IsMessage reports whether k is one of the patterns of messages that can be measured and explained.
func (k Kind) IsMessage() bool { return k >= PingPong && k <= Multicast }

// IsDealt reports whether k can be measured and explained, and is built on rounds of other kinds, or on messages.
func (k Kind) IsDealt() bool { return k > Barrier && k <= Multicast }

// WithEqualCounts is the kind of which k is the form with varying counts.
func (k Kind) WithEqualCounts() Kind { return k - GatherV + Gather }

// Count is how many of size ranks are in p, where that is not Everyone.
func (p Party) Count(size int) int {
	if p == Owner {
		return size
	}
	return 1
}

// Lengths returns the bytes in a rank's output and input, on size ranks.
func (s Signature) Lengths(size int) (dst, src int) {
	block := int(s.Count) * s.Type.Size()
	return block * s.Kind.Senders().Count(size), block * s.Kind.Receivers().Count(size)
}

// Neighbours says from whom a rank receives in a pattern of messages, or -1, and to whom it sends.
//
//	PingPong   each rank of the first half and its like in the second; an odd one out is its own partner
//	SendRecv   a ring
//	Multicast  from the root to all others
func (s Signature) Neighbours(rank, size int) (from int, to []int) {
	switch half := size / 2; {
	case s.Kind == SendRecv:
		return (rank + size - 1) % size, []int{(rank + 1) % size}
	case s.Kind == PingPong && rank == 2*half:
		return rank, []int{rank}
	case s.Kind == PingPong:
		return (rank + half) % (2 * half), []int{(rank + half) % (2 * half)}
	case rank != int(s.Root):
		return int(s.Root), nil
	}
	for other := range size {
		if other != rank {
			to = append(to, other)
		}
	}
	return -1, to
}

// Caller is the kind of the user's call that a round belongs to.
func (s Signature) Caller() Kind {
	if s.For != 0 {
		return s.For
	}
	return s.Kind
}

// AsCalled undoes what carrying a call in a round of another kind did to its signature.
func (s Signature) AsCalled(size int) Signature {
	if s.For == Scatter || s.For == Alltoall {
		s.Count /= int64(size)
	}
	s.Kind, s.For = s.Caller(), 0
	return s
}
