package hier

import (
	"errors"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/fault"
)

// The kinds of failure, for [errors.Is]. An error may be of several kinds: one
// rank's bad argument is ErrInvalid everywhere, and ErrPeerFailed too on the others.
var (
	// ErrMismatch says that ranks made different calls, or were given different settings.
	// The text shows two ranks' calls. Its RankError names the one whose call differs from a third rank's, if that has made one.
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

var errNilFunction = errors.New("the function is nil")

// A RankError names the rank that caused a failure, in the communicator of the call.
type RankError struct {
	Rank int
	Err  error
}

func (e *RankError) Error() string { return fmt.Sprintf("rank %d: %v", e.Rank, e.Err) }
func (e *RankError) Unwrap() error { return e.Err }

// front turns the core's errors into this package's.
var front = &fault.Front{Name: "hier", WithRank: func(rank int, err error) error { return &RankError{rank, err} }}
