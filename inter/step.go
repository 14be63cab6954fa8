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
	// them must be left alone, so only ring and pairwise can take such a problem.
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
	Hold               // they are kept, and the round's Combine reduces one from every node: see order.go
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
	// Along says that the step is in the round of the one before. A send waits only for the
	// receives of earlier rounds. A round has at most one message to each node, and one from each.
	Along bool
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

// withEveryNode appends one round, in which this node sends to each other node and receives from each.
// All begin with their successors, so that they do not send to one node at once.
func (s Steps) withEveryNode(p Problem, send, recv func(node int) Span, reduces bool) Steps {
	for distance := 1; distance < p.Nodes; distance++ {
		to, from, use := p.wrap(p.Me+distance), p.wrap(p.Me-distance), Store
		if reduces && distance < p.Nodes-1 {
			use = Hold
		} else if reduces {
			use = Combine
		}
		s = append(s, Step{To: to, Send: send(to), From: from, Recv: recv(from), Use: use, Along: distance > 1})
	}
	return s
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

func (p Problem) equals(q Problem) bool {
	return p.Kind == q.Kind && p.Count == q.Count && p.Root == q.Root && p.Stride == q.Stride && slices.Equal(p.Starts, q.Starts)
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
