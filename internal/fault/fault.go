// Package fault describes why a communicator broke, in a form that can be sent
// to the other ranks.
package fault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/hiercoll/hiercoll/internal/call"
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
	Lost                 // a rank cannot be reached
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
	Text  string

	cause  error // known only where the fault arose
	remote bool
}

// New returns a Fault caused by rank. The format may use %w.
func New(kind Kind, rank int, format string, args ...any) *Fault {
	cause := fmt.Errorf(format, args...)
	return &Fault{Kind: kind, Rank: rank, Text: cause.Error(), cause: cause}
}

// From returns err as a Fault. One that names no culprit yet is rank's.
func From(err error, rank int) *Fault {
	if f, ok := errors.AsType[*Fault](err); ok {
		return f
	}
	if errors.Is(err, syscall.EMFILE) {
		return New(System, rank, "%w: the limit is %d open files and this rank needs more; "+
			"raise it with `ulimit -n`, or close communicators that are no longer used", err, sys.OpenFileLimit())
	}
	return New(System, rank, "%w", err)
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
	return New(Mismatch, rankB, "rank %d called %v, but rank %d called %v; "+
		"all ranks must make the same calls in the same order", rankA, a, rankB, b)
}

// At returns a copy of f that takes effect in round.
func (f *Fault) At(round uint64) *Fault {
	moved := *f
	moved.Round = round
	return &moved
}

// Remote returns f as the other ranks see it.
func (f *Fault) Remote() *Fault {
	text := f.Text
	if len(text) > maxText {
		text = strings.ToValidUTF8(text[:maxText], "") + "..."
	}
	return &Fault{Kind: f.Kind, Rank: f.Rank, Round: f.Round, Text: text, remote: true}
}

func (f *Fault) Error() string {
	switch f.Kind {
	case Invalid:
		return ErrInvalid.Error() + ": " + f.Text
	case Mismatch:
		return ErrMismatch.Error() + ": " + f.Text
	case Timeout:
		return ErrTimeout.Error() + ": " + f.Text
	case Left, Died, Lost:
		return ErrPeerFailed.Error() + ": " + f.Text
	}
	return f.Text
}

// Unwrap lists the errors that f is, for errors.Is.
func (f *Fault) Unwrap() []error {
	var is []error
	switch f.Kind {
	case Mismatch:
		return []error{ErrMismatch}
	case Timeout:
		return []error{ErrTimeout}
	case Invalid:
		is = append(is, ErrInvalid)
	case Canceled:
		is = append(is, context.Canceled)
	case Expired:
		is = append(is, context.DeadlineExceeded)
	}
	if f.remote || slices.Contains([]Kind{Aborted, Left, Died, Lost}, f.Kind) {
		is = append(is, ErrPeerFailed)
	}
	if f.cause != nil {
		is = append(is, f.cause)
	}
	return is
}

// Ranks words a list of ranks, briefly however long it is.
func Ranks(ranks []int) string {
	const shown = 8
	text := strings.ReplaceAll(strings.Trim(fmt.Sprint(ranks[:min(shown, len(ranks))]), "[]"), " ", ", ")
	switch {
	case len(ranks) == 1:
		return "rank " + text
	case len(ranks) > shown:
		return fmt.Sprintf("ranks %s and %d more", text, len(ranks)-shown)
	}
	return "ranks " + text
}
