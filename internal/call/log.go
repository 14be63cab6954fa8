package call

import "github.com/hiercoll/hiercoll/internal/phrase"

// A Log lists a rank's latest collectives on a communicator, where MPI serves some of them.
type Log struct {
	First uint64 // the number of Calls[0], from 0
	Calls []Logged
}

// Find returns the call of some number, if it is in the log. A nil Log has none.
func (l *Log) Find(number uint64) (c Logged, found bool) {
	if l == nil || number < l.First || number-l.First >= uint64(len(l.Calls)) {
		return c, false
	}
	return l.Calls[number-l.First], true
}

// A Logged is one call in a Log.
type Logged struct {
	Signature Signature
	// IsUnsupported says that only MPI has its operation or its type. Its count is then in bytes.
	IsUnsupported bool
	// IsInvalid says that its arguments are bad, so that only its kind is known.
	IsInvalid bool
}

// Phrase describes the call, for errors.
func (c Logged) Phrase() phrase.Phrase {
	switch s := c.Signature; {
	case c.IsInvalid:
		return phrase.Of("%v with bad arguments, such as overlapping buffers or blocks of unequal size", s.Kind)
	case c.IsUnsupported && s.Kind.Rooted():
		return phrase.Of("%v(%d bytes, root %d) with an operation or a type that is left to MPI", s.Kind, s.Count, phrase.Rank(s.Root))
	case c.IsUnsupported:
		return phrase.Of("%v(%d bytes) with an operation or a type that is left to MPI", s.Kind, s.Count)
	default:
		return s.Phrase()
	}
}
