package hier

import (
	"errors"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// The kinds of failure, for [errors.Is]. An error may be of several kinds: one
// rank's bad argument is ErrInvalid everywhere, and ErrPeerFailed too on the others.
var (
	// ErrMismatch says that ranks made different calls, or were given different settings.
	// Neither is known to be the wrong one, so its RankError names one of the two that the text shows.
	ErrMismatch = fault.ErrMismatch
	// ErrPeerFailed says that another rank died, left, aborted, or failed in its call.
	ErrPeerFailed = fault.ErrPeerFailed
	// ErrTimeout says that a rank did not take part within HIER_TIMEOUT.
	ErrTimeout = fault.ErrTimeout
	// ErrInvalid says that an argument or a setting is wrong.
	ErrInvalid = fault.ErrInvalid
	// ErrClosed says that this rank has closed the communicator.
	ErrClosed = fault.ErrClosed
)

// errClosing ends a call whose communicator is being closed. ErrClosed will not
// do: a program may give that as the cause of an Abort, or of a cancelled context.
var errClosing = errors.New("closing")

// A RankError names the rank that caused a failure, in the communicator of the call.
type RankError struct {
	Rank int
	Err  error
}

func (e *RankError) Error() string { return fmt.Sprintf("rank %d: %v", e.Rank, e.Err) }
func (e *RankError) Unwrap() error { return e.Err }

// callError is the error that a call returns for a fault.
func callError(kind call.Kind, f *fault.Fault) error {
	if f.Rank == fault.NoRank {
		return fmt.Errorf("hier: %v: %w", kind, f)
	}
	return fmt.Errorf("hier: %v: %w", kind, &RankError{f.Rank, f})
}

func closedError(kind call.Kind) error {
	return fmt.Errorf("hier: %v: %w; call Close only after its last use, and note that closing the world closes all", kind, ErrClosed)
}

func nilError(kind call.Kind) error {
	return invalid(kind.String(), "the communicator is nil: get one from Init, and note that Split gives none for a negative colour")
}

// invalid is the error of a bad argument that concerns no other rank.
func invalid(name, format string, args ...any) error {
	return fmt.Errorf("hier: %s: %w", name, fault.New(fault.Invalid, fault.NoRank, format, args...))
}

// renumber gives the culprit of a child communicator's error its rank in the parent.
func renumber(err error, parentRanks []int) error {
	f, ok := errors.AsType[*fault.Fault](err)
	if !ok || f.Rank == fault.NoRank {
		return err
	}
	f = f.At(0)
	f.Rank = parentRanks[f.Rank]
	return f
}
