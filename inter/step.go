package inter

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
)

// A Problem is one node's view of a collective on one buffer. Every node holds a
// buffer of the same length, and works on it in place.
type Problem struct {
	Kind            call.Kind
	Nodes, Me, Root int
	Count           int // elements in the buffer
	// Starts, for collectives with a block for each rank, says where each node's part starts, and
	// ends with the total. It may count in any unit that divides Count, such as ranks or elements.
	Starts []int
	// Stride, if set, is how far apart the nodes' parts start. What lies between
	// them must be left alone, so only a ring can take such a problem.
	Stride int
}

// A Span is the elements Lo to Hi of the buffer, Hi excluded.
type Span struct{ Lo, Hi int }

// Len is the number of elements in s.
func (s Span) Len() int { return s.Hi - s.Lo }

// A Use is what becomes of received elements.
type Use uint8

// The uses.
const (
	Store   Use = iota // they replace the buffer's
	Combine            // they are reduced into the buffer's
	Hold               // they are kept, and the next Combine reduces one from every node, in order of node
)

// nobody stands for the peer of a Step that only sends or only receives.
const nobody = -1

// A Step sends one span and receives another, at the same time.
type Step struct {
	To   int
	Send Span
	From int
	Recv Span
	Use  Use
}

// Steps are what one node does, in order.
type Steps []Step

func (s Steps) send(to int, span Span) Steps { return s.exchange(to, span, nobody, Span{}, Store) }

func (s Steps) recv(from int, span Span, use Use) Steps {
	return s.exchange(nobody, Span{}, from, span, use)
}

func (s Steps) exchange(to int, send Span, from int, recv Span, use Use) Steps {
	return append(s, Step{To: to, Send: send, From: from, Recv: recv, Use: use})
}

// backwards appends the steps of spread, last first and with every arrow
// reversed. Where spread copies an element from one node to all, these reduce it
// from all nodes to that one.
func (s Steps) backwards(spread func(Steps, Problem) Steps, p Problem) Steps {
	first := len(s)
	s = spread(s, p)
	slices.Reverse(s[first:])
	for i, step := range s[first:] {
		s[first+i] = Step{To: step.From, Send: step.Recv, From: step.To, Recv: step.Send, Use: Combine}
	}
	return s
}

func (p Problem) whole() Span { return Span{0, p.Count} }

// parts is the span that belongs to the nodes first to end, end excluded: their
// ranks' blocks, or an even share where there are no blocks.
func (p Problem) parts(first, end int) Span {
	if p.Starts == nil {
		return Span{p.Count * first / p.Nodes, p.Count * end / p.Nodes}
	}
	block := p.Count / p.Starts[p.Nodes]
	return Span{block * p.Starts[first], block * p.Starts[end]}
}

func (p Problem) part(node int) Span {
	if p.Stride > 0 {
		return Span{node * p.Stride, p.Count - (p.Nodes-1-node)*p.Stride}
	}
	return p.parts(node, node+1)
}

// wrap brings a node number that is less than one turn out back onto the ring.
func (p Problem) wrap(node int) int { return (node + p.Nodes) % p.Nodes }
