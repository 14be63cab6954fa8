package shm

import "github.com/hiercoll/hiercoll/internal/sys/raw"

// sharedBuffers is what a rank knows of where its peers' buffers lie.
//
// Buffers are used in place only if all ranks' lie in the same region. Every
// rank then has that region mapped, since its own buffer is in it, and every
// rank comes to the same decision from the envelopes without another exchange.
type sharedBuffers struct {
	places   []location // by rank
	src, dst *region    // those of this rank's buffers; nil for ordinary memory
	// located says that some rank published its location instead of its input.
	located bool
	// srcs and dsts say that all ranks' inputs, and outputs, can be used in place.
	srcs, dsts bool
}

func (s *sharedBuffers) reset() { s.located, s.srcs, s.dsts = false, false, false }

// locate finds this rank's buffers, and reports whether both are shared. A rank
// that has only one gives that twice, to show that it maps that region.
func (s *sharedBuffers) locate(me int, dst, src []byte) bool {
	if dst == nil {
		dst = src
	} else if src == nil {
		src = dst
	}
	s.src, s.places[me].src = find(src)
	s.dst, s.places[me].dst = find(dst)
	return s.src != nil && s.dst != nil
}

// readLocations decides from the envelopes which buffers are used in place.
func (n *Node) readLocations() {
	s := &n.shared
	mine := s.places[n.me]
	srcs, dsts := s.located && mine.src.region != 0, s.located && mine.dst.region != 0
	for rank := range n.Ranks {
		if rank == n.me || n.meter.Dry { // in a dry run, all ranks do as this one does
			s.places[rank] = mine
			continue
		}
		theirs := n.envelopeOf(rank)
		if theirs.head().located == 0 {
			srcs, dsts = false, false
			continue
		}
		s.located, s.places[rank] = true, raw.As[location](theirs.tiny)[0]
		srcs = srcs && s.places[rank].src.region == mine.src.region
		dsts = dsts && s.places[rank].dst.region == mine.dst.region
	}
	// Results from other nodes arrive in the segment, as the blocks of a Gather, Scatter or Alltoall do, and a copy needs both of its ends.
	dsts = dsts && !n.layout.Distributed() && !n.plan.Staged
	if !n.plan.Kind.Reduces() {
		srcs, dsts = srcs && dsts, srcs && dsts
	}
	s.srcs, s.dsts = srcs, dsts
}

// InPlace reports whether this call reads the ranks' inputs where they lie.
func (n *Node) InPlace() bool { return n.shared.srcs }
