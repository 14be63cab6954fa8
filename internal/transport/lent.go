package transport

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Lender is an MPI that lends a communicator its messages, and so any fabric that it has. Only the thread in a collective
// may call it, which is why it is no Provider: it serves the lanes alone, and joins after start-up.
type Lender interface {
	// Send begins a message if request is 0, and otherwise asks after it. Once the message has left, request is 0 again.
	Send(request *int64, to, tag int, data []byte) error
	// Probe returns the length of the next message from a rank, or 0 if none has come.
	Probe(from, tag int) (int, error)
	// Receive takes a message that Probe has found.
	Receive(from, tag int, into []byte) error
}

// longestLent keeps a message's length within an int of C.
const longestLent = 1 << 30

// OpenLent returns a Transport for each channel. Like one that Registers, it is best given memory that stays, which a fabric pins.
func OpenLent(lender Lender, channels []Channel) (transports []inter.Transport) {
	for _, channel := range channels {
		transports = append(transports, &lent{lender: lender, tag: channel.Number, unread: map[int][]byte{}})
	}
	return transports
}

type lent struct {
	lender  Lender
	tag     int
	request int64
	sending []byte         // MPI holds it meanwhile, so it must not be collected
	unread  map[int][]byte // by rank, the rest of a message that was longer than its receive
}

func (l *lent) Send(w *wait.Waiter, to int, data []byte) (int, error) {
	l.sending = data[:min(len(data), longestLent)]
	if err := l.lender.Send(&l.request, to, l.tag, l.sending); err != nil {
		return 0, &inter.LinkError{Rank: to, Err: err}
	} else if l.request != 0 {
		w.OnPolled()
		return 0, nil
	}
	sent := len(l.sending)
	if l.sending = nil; sent < len(data) {
		w.OnPolled()
	}
	return sent, nil
}

func (l *lent) Recv(w *wait.Waiter, from int, into []byte) (n int, err error) {
	if len(l.unread[from]) == 0 {
		if n, err = l.lender.Probe(from, l.tag); n > len(into) {
			l.unread[from] = make([]byte, n)
			err = l.lender.Receive(from, l.tag, l.unread[from])
		} else if n > 0 {
			err = l.lender.Receive(from, l.tag, into[:n])
		}
	}
	if err != nil {
		return 0, &inter.LinkError{Rank: from, Err: err}
	} else if rest := l.unread[from]; len(rest) > 0 {
		n = copy(into, rest)
		l.unread[from] = rest[n:]
	}
	if n < len(into) {
		w.OnPolled()
	}
	return n, nil
}

func (*lent) Close() {}
