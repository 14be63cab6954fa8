package inter

import "github.com/hiercoll/hiercoll/internal/call"

// With a Codec, a chunk's buffer holds exact floats and its messages hold rounded ones. All nodes must end
// an Allreduce with the same bits. So a part's result is packed once, by its owner, and every node, the owner too, unpacks those bytes.

// packed returns a move's message, given its values.
func (l *Lane) packed(f *flight, m *move, values []byte) []byte {
	if f.Kind == call.Allreduce && m.round > 0 && f.moves[m.round-1].isResult {
		return f.moves[m.round-1].payload
	}
	l.outbox = grown(l.outbox, l.task.Codec.PackedBytes(m.Send.Len()))
	l.meter.Pack(l.task.Codec, l.outbox, values, f.salt(m.Send))
	return l.outbox
}

// unpack is use, for a packed payload.
func (l *Lane) unpack(f *flight, m *move) {
	codec, values := l.task.Codec, l.span(f.Buffer, m.Recv)
	if m.Use == Combine {
		l.meter.Operations += int64(m.Recv.Len())
		l.meter.Unpack(codec, values, l.own(f, m.Recv, m.reducesInput), m.payload)
		if !m.isResult || f.Kind != call.Allreduce {
			return
		}
		l.meter.Pack(codec, m.payload, values, f.salt(m.Recv))
	}
	l.meter.Unpack(codec, values, nil, m.payload)
}

// salt differs from node to node, so that nodes with equal values do not make equal errors.
func (f *flight) salt(s Span) uint32 { return uint32(s.Lo*f.Nodes + f.Me) }
