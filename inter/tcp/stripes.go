package tcp

import "github.com/hiercoll/hiercoll/inter"

// Clouds limit what one connection carries, and on a long link so do its buffers and its slow start. So a long message
// is cut into equal stripes, one for each connection. Both ends know its length, and so cut it alike.

const (
	// WholeBytes is the longest message that goes whole, on the first connection. A receiver may read such messages in any pieces.
	WholeBytes = 2 * inter.DivisibleBytes
	minStripe  = 8 << 10
)

// stripes is how far one direction's message has come.
type stripes struct{ length, done int }

// Spread sets the number of connections to each peer. Both ends call it between the same two messages.
func (t *transport) Spread(connections int) { t.width = connections }

// stripe moves the rest of a message, stripe by stripe, until a connection would block.
func (t *transport) stripe(p *peer, s *stripes, rest []byte, move func(*connection, []byte) (int, error)) (moved int, err error) {
	if s.done == 0 {
		s.length = len(rest)
	}
	if s.length <= WholeBytes || t.width == 1 {
		return move(t.connect(p, 1)[0], rest)
	}
	connections := t.connect(p, min(t.width, s.length/minStripe))
	size := (s.length + len(connections) - 1) / len(connections)
	for moved < len(rest) {
		want := min(size-s.done%size, len(rest)-moved)
		n, err := move(connections[s.done/size], rest[moved:][:want])
		if moved, s.done = moved+n, s.done+n; err != nil || n < want {
			return moved, err
		}
	}
	s.done = 0
	return moved, nil
}
