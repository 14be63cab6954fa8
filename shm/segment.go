// Package shm moves data between the ranks of one node, through shared memory.
//
// Every call starts with a signature exchange, in which each rank writes an envelope with its
// signature, and a small message with it (exchange.go). A larger message follows as a pipeline
// of chunks (pipeline.go, chunk.go). Those are staged in the segment, or read straight from the
// ranks' own buffers where these are shared too (region.go). Gather, Scatter and Alltoall
// use the same envelopes and slots (blocks.go). Send and Recv use rings (ring.go).
//
// The package is the engine of package hier and may change in any release.
package shm

import (
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

const (
	// lineBytes keeps writers apart: processors fetch 64-byte lines in pairs.
	lineBytes = 128
	// pageBytes is a multiple of every page size in use.
	pageBytes = 64 << 10
	// ringBytes is the room for the chunks in flight at one stage.
	ringBytes  = config.MaxChunk
	shortBytes = 8 << 10
)

// A flag is a count that one rank writes and that only grows. The writer stores
// it after the data that it announces, and readers load it before that data.
type flag struct {
	atomic.Uint64
	_ [lineBytes - 8]byte
}

// A word is for what is not a count.
type word struct {
	atomic.Uint32
	_ [lineBytes - 4]byte
}

// A phase is something that each rank does to every chunk of a pipeline.
type phase int

const (
	staged  phase = iota // its input is where others can read it
	grouped              // its slice of its group's sum is ready
	summed               // its slice of the node's sum is ready
	taken                // it has copied the result out
	numPhases
)

// rankFlags are the flags of one rank.
type rankFlags struct {
	bell      word            // see wait.Bell
	accessing word            // the rank is using its peers' buffers; see fence.go
	present   flag            // 1 once the rank has reserved the pages that its peers poll
	completed flag            // the last round that the rank has finished with
	chunks    [numPhases]flag // how many chunks, over all calls, are past each phase
	gates     flag            // the round and the gate that its GPU has reached; see gate.go
	places    struct {
		plan.Places
		_ [lineBytes - 32]byte
	}
}

// A header starts the segment. The ranks' flags follow it.
type header struct {
	failed   word                    // some rank has failed inside a call; see fence.go
	sleepers word                    // see wait.Bell
	agreed   flag                    // the last round on which all nodes agreed after the release; the first leader writes
	crossed  [config.MaxLeaders]flag // chunks past the network, by lane; the lane's leader writes
	released [config.MaxLeaders]flag // of those, the ones that no device reads any more; likewise
}

// An envelope is one message of the signature exchange. Its writer fills it in and then stores round.
//
// Its parts are found through slices, not as fields of one struct in the segment: Go checks a pointer
// by loading from it, and that load would take the head's cache line from a peer about to write it.
type envelope struct {
	heads       []head // just one
	tiny, small []byte // the payload lies in the first that holds it
}

func (e *envelope) head() *head { return &e.heads[0] }

// A head is the start of an envelope. With a tiny payload, it makes one cache line.
type head struct {
	round     atomic.Uint64
	signature call.Signature
	located   uint64 // non-zero: tiny holds a location, and no payload is piggybacked
}

func (e *envelope) payload(bytes int) []byte {
	if bytes <= plan.TinyBytes {
		return e.tiny[:bytes]
	}
	return e.small[:bytes]
}

// A segment is a node's shared memory. After the header and the flags, which all ranks reserve, each has a
// run of pages that it reserves itself when it first needs them, so they lie on its NUMA node:
//
//	every rank       two envelopes, used in turn; a ring of its staged inputs
//	a group's first  the group's envelope; a ring of the group's sums
//	a lane's leader  a ring of the node's results; for lane 0, the release envelope
//
// A communicator of just two ranks has only two envelopes. Both ranks write both, so both reserve them, with the flags.
type segment struct {
	header         *header
	flags          []rankFlags
	envelopes      [][2]*envelope
	stages         [][]byte
	groupEnvelopes []*envelope
	groupSums      [][]byte
	release        *envelope
	results        [][]byte // by lane
	isPair         bool     // the whole communicator is two ranks of one node

	// pages[i] to pages[i+1] are rank i's to reserve.
	pages []int
	// own has what this rank reserves, by what first needs it.
	own [numNeeds][][]byte
}

// A need is a class of calls, each of which uses more of the segment than the one before.
type need int

const (
	tinyCalls  need = iota // the flags, and the first cache lines of the envelopes
	shortCalls             // the first shortBytes of the envelopes
	smallCalls             // the rest of the envelopes
	largeCalls             // the rings
	longLinks              // the rest of the lanes' rings, of which a call reserves only what it uses
	numNeeds
)

// carve divides memory into the segment as the node's rank me sees it. With nil memory it only measures.
func carve(memory []byte, l *plan.Layout, node *plan.Node, me int) segment {
	var own [numNeeds][][]byte
	ranks, used, owner, distributed := len(node.Ranks), 0, me, l.Distributed()
	take := func(bytes int, neededBy need) []byte {
		used += bytes
		if memory == nil {
			return nil
		}
		part := memory[used-bytes : used : used]
		if owner == me {
			own[neededBy] = append(own[neededBy], part)
		}
		return part
	}
	takeEnvelope := func() *envelope {
		line := take(lineBytes, tinyCalls)
		take(shortBytes, shortCalls)
		take(config.MaxSmall-shortBytes, smallCalls)
		if memory == nil {
			return nil
		}
		return &envelope{raw.As[head](line)[:1], line[raw.SizeOf[head]():][:plan.TinyBytes], memory[used-config.MaxSmall : used : used]}
	}
	s := segment{
		header:    first(raw.As[header](take(raw.SizeOf[header](), tinyCalls))),
		flags:     raw.As[rankFlags](take(ranks*raw.SizeOf[rankFlags](), tinyCalls)),
		envelopes: make([][2]*envelope, ranks), stages: make([][]byte, ranks),
		groupEnvelopes: make([]*envelope, len(node.Groups)), groupSums: make([][]byte, len(node.Groups)),
		results: make([][]byte, len(node.Leaders)), isPair: ranks == 2 && !distributed,
	}
	if s.isPair {
		s.envelopes[0][0], s.envelopes[1][0] = takeEnvelope(), takeEnvelope()
	}
	used = roundUp(used, pageBytes)
	s.pages = []int{used}
	for rank := range ranks {
		owner = rank
		if ranks > 1 && !s.isPair {
			s.envelopes[rank] = [2]*envelope{takeEnvelope(), takeEnvelope()}
		}
		if ranks > 1 {
			s.stages[rank] = take(ringBytes, largeCalls)
		}
		for g, group := range node.Groups {
			if group[0] == rank && len(node.Groups) > 1 {
				s.groupEnvelopes[g], s.groupSums[g] = takeEnvelope(), take(ringBytes, largeCalls)
			}
		}
		for lane, leader := range node.Leaders {
			if leader != rank || ranks == 1 && !distributed {
				continue
			}
			take(ringBytes, largeCalls)
			if take(l.LaneBytes-ringBytes, longLinks); memory != nil {
				s.results[lane] = memory[used-l.LaneBytes : used : used]
			}
			if lane == 0 {
				s.release = takeEnvelope()
			}
		}
		used = roundUp(used, pageBytes)
		s.pages = append(s.pages, used)
	}
	s.own = own
	return s
}

// Extent returns the size of a node's segment, and the part whose pages one of its ranks reserves.
func Extent(l *plan.Layout, rank int) (size, ownOffset, ownLength int) {
	node, me := locate(l, rank)
	pages := carve(nil, l, node, me).pages
	return pages[len(node.Ranks)], pages[me], pages[me+1] - pages[me]
}

func first[T any](s []T) *T {
	if len(s) == 0 {
		return nil
	}
	return &s[0]
}

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }
