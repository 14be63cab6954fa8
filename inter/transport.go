// Package inter moves data between nodes.
//
// An algorithm is a pure function from a Problem to the Steps that one node
// takes. A Lane takes chunks through those steps, over a Transport and several at a time.
// It never blocks, so one goroutine can drive several lanes between its local work.
//
// The package is the engine of package hier and may change in any release.
package inter

import "github.com/hiercoll/hiercoll/internal/wait"

// A Transport carries the messages of one lane between that lane's leaders.
//
// Messages between two ranks arrive in the order sent, and both know a message's
// length beforehand. At most one send and one receive are under way at a time.
// Neither method blocks. Each returns how many bytes it has finished with, and
// the caller repeats it with the rest until none are left. A method that returns
// early has told w what to sleep on, or will wake the rank through w.Bell.
//
// A send may finish before its receive has begun, or only afterwards. An error
// is a *LinkError, or else a failure of this rank.
//
// Ranks whose calls differ expect different lengths. So that they can find that
// out, the signature that starts a message arrives whatever length is expected.
// Package transporttest checks all this. A message of up to DivisibleBytes may also
// be received as several shorter ones, which Send and Recv of package hier rest on.
type Transport interface {
	Send(w *wait.Waiter, to int, data []byte) (int, error)
	Recv(w *wait.Waiter, from int, into []byte) (int, error)
	// Close releases the links. Messages whose Send has finished still arrive.
	Close()
}

// An AsyncTransport can have many messages under way, since a device reads and writes their memory by itself.
type AsyncTransport interface {
	Transport
	// Inbox is memory that Recv fills with no copy.
	Inbox() []byte
	// Expect announces the next Recv from a rank that is not yet announced. From now on, the peer may
	// write to into. While any from that rank is announced, its next Recv must be too.
	Expect(from int, into []byte) error
	// Post is Send, but may finish while the device still holds data. Until it lets go, data must not change, and Close may lose it.
	Post(w *wait.Waiter, to int, data []byte) (int, error)
	// Holds reports whether the device holds any part of memory for a Post. If so, it has told w what
	// to sleep on. IsNeeded says that the caller can do nothing else meanwhile, and serves only for counting.
	Holds(w *wait.Waiter, memory []byte, isNeeded bool) (bool, error)
}

// DivisibleBytes is the longest message that every Transport lets its receiver divide.
const DivisibleBytes = 16 << 10

// A LinkError says that the link to a rank broke or could not be made.
type LinkError struct {
	Rank int
	Err  error
}

func (e *LinkError) Error() string { return e.Err.Error() }
func (e *LinkError) Unwrap() error { return e.Err }
