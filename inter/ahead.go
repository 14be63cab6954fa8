package inter

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// receivesAhead is how many receives are announced, the current one included.
	receivesAhead = 8
	placeAlign    = 64
)

// A lookahead keeps a lane from waiting for a device's answers. It announces receives before their turn, so that
// a sender finds its place granted, and it lets a step end before its send is acknowledged.
//
// What is reduced lands in the inbox, which is used as a ring. Its lane's Tasks have batches of one chunk.
type lookahead struct {
	transport AsyncTransport
	cursor    cursor  // the next step to announce
	places    []place // of the announced receives, from the current one on

	inbox        []byte
	taken, freed int // bytes of the inbox, counted over all laps
}

// A place is where a step receives.
type place struct {
	memory []byte
	taken  int // of the inbox, up to and with this step
}

// LookAhead has the lane keep several messages in flight, if its transport can, and reports whether it can.
// A buffer is then in use until Holds says otherwise, though it is Done. Such a lane cannot Open.
func (l *Lane) LookAhead() bool {
	t, can := l.transport.(AsyncTransport)
	if can {
		l.lookahead = &lookahead{transport: t, inbox: t.Inbox()}
	}
	return can
}

// Holds reports whether a send from memory has yet to be acknowledged. See AsyncTransport.
func (l *Lane) Holds(w *wait.Waiter, memory []byte, isNeeded bool) (bool, error) {
	if l.ahead == nil {
		return false, nil
	}
	return l.ahead.transport.Holds(w, memory, isNeeded)
}

// announce gives places to the coming receives, in order, as far as it can. The current one gets one once its chunk is ready.
func (l *Lane) announce() error {
	for a := l.ahead; a != nil && len(a.places) < receivesAhead; {
		f := l.flight(a.cursor.chunk)
		if f == nil {
			return nil
		}
		if m := &f.moves[a.cursor.step]; m.Recv.Len() > 0 {
			into := l.placeAhead(f, m)
			if into == nil {
				return nil
			}
			a.places = append(a.places, place{into, a.taken})
			if err := a.transport.Expect(l.leaders[m.From], into); err != nil {
				return err
			}
		}
		l.advanceCursor(&a.cursor, f)
	}
	return nil
}

// placeAhead returns the memory for the next receive to announce, or nil if that must wait.
func (l *Lane) placeAhead(f *flight, m *move) []byte {
	a, length := l.ahead, l.messageBytes(m)
	switch {
	case l.landsInBuffer(m) && l.isReady(f, a.cursor.chunk):
		return l.span(f.Buffer, m.Recv)
	case l.landsInBuffer(m):
		return nil
	}
	if into := a.take(length); into != nil || len(a.places) > 0 {
		return into
	}
	return f.keep(length)
}

// take returns the next bytes of the inbox, or nil if they are not free.
func (a *lookahead) take(length int) []byte {
	size := len(a.inbox)
	if length > size {
		return nil
	}
	start := (a.taken + placeAlign - 1) / placeAlign * placeAlign
	if start%size+length > size {
		start += size - start%size
	}
	if a.freed == a.taken {
		a.freed = start
	}
	if start+length-a.freed > size {
		return nil
	}
	a.taken = start + length
	return a.inbox[start%size:][:length]
}

// leave ends the current receive. Unless payloads are being held, its place and all before it are free.
func (a *lookahead) leave(isHolding bool) {
	if !isHolding {
		a.freed = max(a.freed, a.places[0].taken)
	}
	if a.places = slices.Delete(a.places, 0, 1); len(a.places) == 0 && !isHolding {
		a.taken, a.freed = 0, 0
	}
}
