package kernel

// A Meter does a rank's copying and arithmetic, and counts its work.
//
// A dry Meter counts and touches no data. Running a collective on one is how
// its cost is predicted, so predictions come from the code that runs.
type Meter struct {
	Dry bool
	// Touch, on a dry Meter, is told of the memory that would be read or written, or of nil for a flag.
	Touch func(memory []byte)

	Operations int64 // elements combined
	BytesSent  int64 // over the network
	BytesSaved int64 // that compression has kept off it
	Messages   int64 // sent over the network
	Copied     int64 // bytes; a dry Meter leaves it alone

	tree     treeReducer
	streamer Streamer

	Pretended int64 // buffers that a dry Meter has left untouched
}

// Apply is r.Apply, counted.
func (m *Meter) Apply(r *Reducer, dsts, srcs [][]byte) {
	if len(srcs) == 1 && r.copies {
		for _, dst := range dsts {
			m.Copy(dst, srcs[0])
		}
		return
	}
	m.Operations += int64(len(srcs)-1) * int64(len(srcs[0])>>r.inShift)
	switch {
	case m.Dry:
		m.Pretend(dsts...)
		m.Pretend(srcs...)
	case r.shape.isFold(len(srcs)):
		r.Apply(dsts, srcs)
	default:
		m.tree.apply(&r.shape, dsts, srcs)
	}
}

// Copy copies src to the start of dst, unless it lies there already.
func (m *Meter) Copy(dst, src []byte) {
	if len(src) == 0 || &dst[0] == &src[0] {
		return
	}
	if m.Dry {
		m.Pretend(dst[:len(src)], src)
	} else {
		Copy(dst, src)
		m.Copied += int64(len(src))
	}
}

// Stream is Copy for data that one other core will read: see Streamer.
func (m *Meter) Stream(dst, src []byte) {
	if m.Dry || len(src) == 0 || &dst[0] == &src[0] {
		m.Copy(dst, src)
		return
	}
	m.streamer.Copy(dst, src)
	m.Copied += int64(len(src))
}

// Pack is c.Pack, unless the Meter is dry.
func (m *Meter) Pack(c *Codec, packed, values []byte, salt uint32) {
	if m.Dry {
		m.Pretend(packed, values)
	} else {
		c.Pack(packed, values, salt)
	}
}

// Unpack is c.Unpack, unless the Meter is dry.
func (m *Meter) Unpack(c *Codec, values, addends, packed []byte) {
	if m.Dry {
		m.Pretend(packed, values)
	} else {
		c.Unpack(values, addends, packed)
	}
}

// Pretend is what a dry Meter does in place of touching memory.
func (m *Meter) Pretend(buffers ...[]byte) {
	m.Pretended += int64(len(buffers))
	for i := 0; m.Touch != nil && i < len(buffers); i++ {
		m.Touch(buffers[i])
	}
}
