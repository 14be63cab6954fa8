package fault

import (
	"errors"
	"fmt"
	"sync"

	"github.com/hiercoll/hiercoll/internal/phrase"
)

// A CallError is the failure of one of the program's calls.
type CallError struct {
	Call string
	Err  error

	once     sync.Once
	withRank error // see frontError
}

// InCall returns err as the error of the function name. Nil stays nil.
func InCall(name any, err error) error {
	if f, isFault := errors.AsType[*Fault](err); isFault {
		err = f
	} else if err == nil {
		return nil
	} else if errors.Is(err, ErrClosed) {
		err = fmt.Errorf("%w; call Close only after its last use, and note that closing the world closes all, "+
			"and that Shrink and Grow return the communicator to use from then on", ErrClosed)
	}
	return &CallError{Call: fmt.Sprint(name), Err: err}
}

// BadArgument is the error of an argument to the function name that concerns no other rank.
func BadArgument(name any, cause error) error { return InCall(name, New(Invalid, NoRank, "%w", cause)) }

// Culprit is the rank that caused an error, or NoRank.
func Culprit(err error) int {
	if f, isFault := errors.AsType[*Fault](err); isFault {
		return f.Rank
	}
	return NoRank
}

// Phrase names the call, the culprit and the cause.
func (e *CallError) Phrase() phrase.Phrase {
	if rank := Culprit(e); rank != NoRank {
		return phrase.Of("%s: rank %d: %v", e.Call, phrase.Rank(rank), e.Err)
	}
	return phrase.Of("%s: %v", e.Call, e.Err)
}

func (e *CallError) Error() string { return e.Phrase().String() }
func (e *CallError) Unwrap() error { return e.Err }

// A Front is a Go package that programs call.
type Front struct {
	Name string
	// WithRank makes the package's own error type for a culprit.
	WithRank func(rank int, err error) error
}

// Error returns a CallError as the front's users see it. Any other error, or nil, stays as it is.
func (f *Front) Error(err error) error {
	if call, isCall := err.(*CallError); isCall { //nolint:errorlint // one that is wrapped has its text already
		return frontError{f, call}
	}
	return err
}

// A frontError is a value, so that the calls that repeat a failure return equal errors.
type frontError struct {
	front *Front
	call  *CallError
}

func (e frontError) Error() string { return e.front.Name + ": " + e.call.Error() }

// WithoutFront is the reverse of Front.Error.
func WithoutFront(err error) error {
	if e, hasFront := err.(frontError); hasFront { //nolint:errorlint // as there
		return e.call
	}
	return err
}

func (e frontError) Unwrap() error {
	if rank := Culprit(e.call); rank != NoRank {
		e.call.once.Do(func() { e.call.withRank = e.front.WithRank(rank, e.call.Err) }) // errors.Is must find what errors.As has
		return e.call.withRank
	}
	return e.call.Err
}

// IsClosed reports whether a call ended because this rank closed its communicator. A Fault
// never says that, though it may wrap ErrClosed: a program can give any cause to Abort.
func IsClosed(err error) bool {
	_, isFault := errors.AsType[*Fault](err)
	return !isFault && errors.Is(err, ErrClosed)
}

// Renumber turns a child communicator's error into the parent's, where rank r is parentRanks[r], or NoRank.
func Renumber(err error, parentRanks []int) error {
	inChild, isFault := errors.AsType[*Fault](err)
	if !isFault {
		return err
	}
	f := inChild.At(0)
	f.Text, f.Ranks, f.Calls = f.Text.Renumber(parentRanks), nil, nil
	if f.Rank != NoRank {
		f.Rank = parentRanks[f.Rank]
	}
	for _, rank := range inChild.Ranks {
		if parentRanks[rank] != NoRank {
			f.Ranks = append(f.Ranks, parentRanks[rank])
		}
	}
	return f
}
