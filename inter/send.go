package inter

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// Send is the half of Advance that only sends. It changes no buffer that a Chunk's Src stands in for,
// so it may run before the nodes have agreed on the call. It then sends the first round of the first batch.
func (l *Lane) Send(w *wait.Waiter) (moved bool, err error) {
	for t := &l.sending; ; moved = true {
		f := l.flight(t.chunk)
		if f == nil {
			return moved, nil
		}
		if m := &f.moves[t.step]; m.Send.Len() > 0 || l.signed && m.To != nobody {
			if !t.begun && (f.received < m.round || !l.isReady(f, t.chunk)) {
				return moved, nil
			}
			if n, err := l.write(w, f, m); err != nil || len(t.rest) > 0 {
				return moved || n > 0, err
			}
		}
		t.begun, t.rest, f.sent = false, nil, t.step+1
		l.advanceCursor(&t.cursor, f)
	}
}

// write gives the transport what it takes of a move's message.
func (l *Lane) write(w *wait.Waiter, f *flight, m *move) (n int, err error) {
	t := &l.sending
	if !t.begun {
		t.begun, t.rest = true, l.message(f, m)
		l.meter.Messages++
		l.meter.BytesSent += int64(len(t.rest))
	}
	if l.meter.Dry {
		t.rest = nil
		return 0, nil
	}
	to := l.leaders[m.To]
	if l.ahead != nil {
		n, err = l.ahead.transport.Post(w, to, t.rest)
	} else {
		n, err = l.transport.Send(w, to, t.rest)
	}
	if t.rest = t.rest[n:]; len(t.rest) > 0 && err == nil {
		w.OnRemote(to)
	}
	return n, err
}

// message returns the bytes that a move sends.
func (l *Lane) message(f *flight, m *move) []byte {
	data := l.own(f, m.Send, m.sendsInput)
	switch {
	case l.signed:
		l.outbox = grown(l.outbox, call.SignatureBytes+len(data))
		l.meter.Copy(l.outbox[copy(l.outbox, raw.Bytes(l.signature[:])):], data)
		return l.outbox
	case l.task.Codec != nil:
		packed := l.packed(f, m, data)
		l.meter.BytesSaved += int64(len(data) - len(packed))
		return packed
	case f.Dst != nil:
		l.meter.Copy(l.span(f.Buffer, m.Send), data)
		return l.span(f.Buffer, m.Send)
	}
	return data
}
