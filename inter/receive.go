package inter

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// What is stored may land in the buffer while earlier steps have yet to send that span. That is safe in every algorithm:
// the result that is stored there cannot be complete, and so is not sent, until this node's part of it has arrived.
// What is reduced must wait for the sends up to its own step.

// receive goes on with one step's receive, and reports whether it got any further.
func (l *Lane) receive(w *wait.Waiter) (moved bool, err error) {
	t := &l.receiving
	f := l.flight(t.chunk)
	if f == nil {
		return false, nil
	}
	m := &f.moves[t.step]
	if m.Recv.Len() > 0 || l.signed && m.From != nobody {
		if !t.begun {
			if !l.isReady(f, t.chunk) {
				return false, nil
			}
			if t.whole, err = l.placeOfNext(f, m); err != nil {
				return false, err
			}
			t.begun, t.rest = true, t.whole
		}
		if moved, err = l.read(w, f, m); err != nil || len(t.rest) > 0 {
			return moved, err
		}
		if isDone, err := l.use(w, f, t.step, t.whole); err != nil || !isDone {
			return moved, err
		}
		if l.ahead != nil {
			l.ahead.leave(m.Use == Hold)
		}
	}
	t.begun, t.whole, t.rest, f.received = false, nil, nil, t.step+1
	l.advanceCursor(&t.cursor, f)
	return true, nil
}

// placeOfNext returns the memory for the message that is about to be received.
func (l *Lane) placeOfNext(f *flight, m *move) ([]byte, error) {
	if l.ahead != nil {
		if err := l.announce(); err != nil {
			return nil, err
		}
		return l.ahead.places[0].memory, nil
	}
	switch length := l.messageBytes(m); {
	case l.landsInBuffer(m):
		return l.span(f.Buffer, m.Recv), nil
	case m.Use == Hold || l.task.Codec != nil && m.isResult:
		return f.keep(length), nil
	default:
		l.inbox = grown(l.inbox, length)
		return l.inbox, nil
	}
}

func (l *Lane) landsInBuffer(m *move) bool { return m.Use == Store && !l.signed && l.task.Codec == nil }

// messageBytes is the length of what a move receives.
func (l *Lane) messageBytes(m *move) int {
	switch bytes := m.Recv.Len() * l.task.Reducer.InSize; {
	case l.signed:
		return call.SignatureBytes + bytes
	case l.task.Codec != nil:
		return l.task.Codec.PackedBytes(m.Recv.Len())
	default:
		return bytes
	}
}

// read takes what has arrived of a move's message.
func (l *Lane) read(w *wait.Waiter, f *flight, m *move) (moved bool, err error) {
	t := &l.receiving
	if l.meter.Dry || len(t.rest) == 0 {
		t.rest = nil
		return false, nil
	}
	from := l.leaders[m.From]
	n, err := l.transport.Recv(w, from, t.rest)
	if err != nil {
		return false, err
	}
	if t.rest = t.rest[n:]; len(t.rest) > 0 {
		w.OnRemote(from)
	}
	// A peer that disagrees may send less than is expected, so this cannot wait for the rest.
	if l.signed && len(t.whole)-len(t.rest) >= call.SignatureBytes {
		if theirs := raw.As[call.Signature](t.whole)[0]; theirs != l.signature[0] {
			return false, fault.Disagreement(l.leaders[f.Me], l.signature[0], from, theirs)
		}
	}
	return n > 0, nil
}

// use does with a message what its step says. It is not done if it would overwrite what is still being sent.
func (l *Lane) use(w *wait.Waiter, f *flight, step int, message []byte) (isDone bool, err error) {
	m := &f.moves[step]
	if m.Recv.Len() == 0 {
		return true, nil
	}
	if m.payload = message; l.signed {
		m.payload = message[call.SignatureBytes:]
	}
	own, dsts := l.own(f, m.Recv, m.reducesInput && m.Use != Store), l.outputs(f, step)
	if m.Use == Combine {
		if f.sent <= step {
			return false, nil
		}
		if isHeld, err := l.Holds(w, dsts[len(dsts)-1], true); err != nil || isHeld {
			return false, err
		}
	}
	switch {
	case l.task.Codec != nil:
		l.unpack(f, m)
	case m.Use == Store:
		l.meter.Copy(dsts[0], m.payload)
		m.payload = nil // it may be the program's memory
	case m.Use == Hold:
	case l.combine != nil:
		l.meter.Operations += int64(m.Recv.Len())
		err = l.combine(own, m.payload)
	case m.Along:
		l.sumInOrder(&f.Problem, dsts, l.heldTerms(f, step, own))
	default:
		l.srcs = [2][]byte{own, m.payload}
		l.meter.Apply(l.task.Reducer, dsts, l.srcs[:])
	}
	return true, err
}

// outputs lists where a step puts its span. The buffer, if it is among them, comes last.
func (l *Lane) outputs(f *flight, step int) [][]byte {
	m, dsts := &f.moves[step], l.dsts[:0]
	if f.Dst != nil && m.isResult {
		dsts = append(dsts, l.span(f.Dst, m.Recv))
	}
	if len(dsts) == 0 || step+1 < len(f.moves) {
		dsts = append(dsts, l.span(f.Buffer, m.Recv))
	}
	return dsts
}
