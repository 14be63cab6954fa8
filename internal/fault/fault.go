// Package fault describes why a communicator broke, in a form that can be sent
// to the other ranks.
package fault

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// The errors that package hier exports.
var (
	ErrMismatch   = errors.New("ranks disagree")
	ErrPeerFailed = errors.New("peer failed")
	ErrTimeout    = errors.New("timed out")
	ErrInvalid    = errors.New("invalid argument")
	ErrClosed     = errors.New("communicator is closed")
)

// Kind is a class of cause.
type Kind uint8

// The kinds. Their numbers are part of the wire protocol.
const (
	System   Kind = iota // the operating system refused something
	Invalid              // a bad argument or setting
	Mismatch             // ranks disagree
	Timeout              // a live rank did not take part
	Canceled             // a context was cancelled
	Expired              // a context's deadline passed
	Aborted              // Abort was called
	Left                 // a rank closed the communicator
	Died                 // a process ended without closing it
	Lost                 // a rank's host cannot be reached
	Cut                  // two hosts that both run cannot reach each other
)

// NoRank is the Rank of a Fault that no single rank caused.
const NoRank = -1

// maxText bounds the text that is sent to other ranks.
const maxText = 4096

// A Fault is the cause of a communicator's failure.
type Fault struct {
	Kind Kind
	Rank int // who caused it
	// Round is the first round of the communicator that cannot complete. Earlier
	// ones may still finish, so a rank that leaves early fails nobody's last call.
	Round uint64
	Text  phrase.Phrase
	// Ranks lists all the ranks that did not answer, where that is the fault.
	Ranks []int `json:",omitempty"`
	// Outsider is the real culprit's ID, if that is not in the communicator.
	Outsider *int `json:",omitempty"`
	// IsOfMessage says that a Mismatch is between a send and its receive, and so not of the collective that it ends.
	IsOfMessage bool `json:",omitempty"`
	// Origin is the rank that proposed it as the cause.
	Origin int
	// Because is set where a rank left after a failure on another communicator. It is that failure.
	Because *Fault `json:",omitempty"`
	// Calls has the two calls of a Disagreement, on the rank that found it.
	Calls []RankCall `json:"-"`

	cause  error // known only where the fault arose
	remote bool
}

// A RankCall is the call that a rank made.
type RankCall struct {
	Rank int
	call.Signature
}

// New returns a Fault caused by rank. The format is that of phrase.Of, and may use %w.
func New(kind Kind, rank int, format string, args ...any) *Fault {
	return &Fault{Kind: kind, Rank: rank, Text: phrase.Of(format, args...), cause: fmt.Errorf(format, args...)}
}

// From returns err as a Fault. One that names no culprit yet is rank's.
func From(err error, rank int) *Fault {
	if f, ok := errors.AsType[*Fault](err); ok {
		return f
	}
	return New(System, rank, "%w", sys.NameLimit(err))
}

// FromContext returns the Fault of rank's ended context.
func FromContext(ctx context.Context, rank int) *Fault {
	kind, err := Canceled, ctx.Err()
	if errors.Is(err, context.DeadlineExceeded) {
		kind = Expired
	}
	if cause := context.Cause(ctx); !errors.Is(cause, err) {
		return New(kind, rank, "%w: %w", err, cause)
	}
	return New(kind, rank, "%w", context.Cause(ctx))
}

// Disagreement returns the Fault of two ranks whose calls differ.
func Disagreement(rankA int, a call.Signature, rankB int, b call.Signature) *Fault {
	if rankA > rankB {
		rankA, a, rankB, b = rankB, b, rankA, a
	}
	f := CallsDiffer(rankB, rankA, a, rankB, b)
	f.Calls = []RankCall{{rankA, a}, {rankB, b}}
	return f
}

// CallsDiffer is Disagreement for any description of the calls, and a culprit that is already known.
func CallsDiffer(culprit, rankA int, a phrase.Phraser, rankB int, b phrase.Phraser) *Fault {
	return New(Mismatch, culprit, "rank %d called %s, but rank %d called %s; "+
		"all ranks must make the same calls in the same order", phrase.Rank(rankA), a, phrase.Rank(rankB), b)
}

// At returns a copy of f that takes effect in round.
func (f *Fault) At(round uint64) *Fault {
	moved := *f
	moved.Round = round
	return &moved
}

// Remote returns f as the other ranks see it.
func (f *Fault) Remote() *Fault {
	remote := &Fault{Kind: f.Kind, Rank: f.Rank, Round: f.Round, Text: f.Text.Shorten(maxText), Ranks: f.Ranks, Outsider: f.Outsider, Origin: f.Origin,
		IsOfMessage: f.IsOfMessage, remote: true}
	if f.Because != nil {
		remote.Because = f.Because.Remote()
		remote.Because.cause = ErrPeerFailed // whatever its kind, a peer has left
	}
	return remote
}

// Root is the failure that made a rank leave, if f is such a departure, and otherwise f.
func (f *Fault) Root() *Fault { return cmp.Or(f.Because, f) }

// Blamed lists the culprit, if there is one, and then the other ranks that did not answer.
func (f *Fault) Blamed() []int {
	others := slices.DeleteFunc(slices.Clone(f.Ranks), func(rank int) bool { return rank == f.Rank })
	if f.Rank == NoRank {
		return others
	}
	return append([]int{f.Rank}, others...)
}

// MessageDiffers returns the Mismatch of a message that does not fit its receive.
func MessageDiffers(sender int, format string, args ...any) *Fault {
	f := New(Mismatch, sender, format, args...)
	f.IsOfMessage = true
	return f
}

// IsEnd reports whether f says that a rank is no longer there.
func (f *Fault) IsEnd() bool { return f.Kind == Left || f.Kind == Died || f.Kind == Lost }

// Beside returns f as the error of a rank whose own call failed with own. If that
// was for a reason of the rank's own, such as its context, the error has it too.
func (f *Fault) Beside(own *Fault, rank int) *Fault {
	if own.Rank != rank || own.remote || own.cause == nil || errors.Is(f, own.cause) || own.IsEnd() {
		return f
	}
	both := *f
	both.cause = errors.Join(f.cause, own)
	if !slices.Equal(own.Text, f.Text) {
		both.Text = phrase.Of("%v; this rank's own call failed too: %v", f.Text, own)
	}
	return &both
}

func (f *Fault) Error() string { return f.Phrase().String() }

// Phrase is the fault's text, after the name of its kind.
func (f *Fault) Phrase() phrase.Phrase {
	switch f.Kind {
	case Invalid:
		return phrase.Of("%v: %v", ErrInvalid, f.Text)
	case Mismatch:
		return phrase.Of("%v: %v", ErrMismatch, f.Text)
	case Timeout:
		return phrase.Of("%v: %v", ErrTimeout, f.Text)
	case Left, Died, Lost, Cut:
		return phrase.Of("%v: %v", ErrPeerFailed, f.Text)
	}
	return f.Text
}

// Unwrap lists the errors that f is, for errors.Is.
func (f *Fault) Unwrap() []error {
	var is []error
	switch f.Kind {
	case Mismatch:
		is = append(is, ErrMismatch)
	case Timeout:
		is = append(is, ErrTimeout)
	case Invalid:
		is = append(is, ErrInvalid)
	case Canceled:
		is = append(is, context.Canceled)
	case Expired:
		is = append(is, context.DeadlineExceeded)
	}
	if f.remote && f.Kind != Mismatch && f.Kind != Timeout || f.IsEnd() || f.Kind == Aborted || f.Kind == Cut {
		is = append(is, ErrPeerFailed)
	}
	if f.cause != nil {
		is = append(is, f.cause)
	}
	return is
}
