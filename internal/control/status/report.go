// Package status finds out who holds a running job up.
//
// Each rank writes a [Report] of its own calls and waits. One rank gathers the reports, and the pure function [Diagnose] turns them into
// a [Job]. `hiercoll status` gets the Job from any rank of its host, through a socket that only the job's user can use.
package status

import (
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Report is what one rank says of itself. It names ranks by their IDs, and holds none of the program's data.
type Report struct {
	Calls  int64
	Waited time.Duration
	Share  float64 // the fraction of recent time spent waiting
	Comms  []CommReport
}

// A CommReport is about one of a rank's communicators.
type CommReport struct {
	// Key identifies the communicator, and is the same on all its ranks.
	Key, Name string
	Size      int
	// Started is the last round that the rank has begun.
	Started uint64
	// Call is the collective in progress, if any.
	Call    string        `json:",omitempty"`
	InCall  time.Duration `json:",omitempty"`
	Waits   []Wait        `json:",omitempty"`
	History History
}

// A Wait is an operation that makes no progress.
type Wait struct {
	For  []int
	Idle time.Duration
	// IsMessage tells a send or a receive from the collective in progress.
	IsMessage bool `json:",omitempty"`
}

// A History has a rank's recent long waits for the others to arrive.
type History struct {
	// The history is complete from round From on, which covers the last Span of time.
	From   uint64
	Span   time.Duration
	Rounds []uint64 `json:",omitempty"`
	Micros []int64  `json:",omitempty"` // the wait in each
	// Hidden is the part of each wait, in microseconds, that overlapped with the program's own work.
	Hidden []int64 `json:",omitempty"`
}

const (
	// LongWait is the shortest wait that a History keeps. Shorter waits reflect the network and the scheduler more than the program.
	LongWait = time.Millisecond
	// A History keeps at most historyLength waits, and drops those older than historySpan.
	historyLength = 256
	historySpan   = 30 * time.Second
	// But it keeps the last leastHistory waits until they reach the age oldest, for programs with long steps.
	leastHistory = 2 * leastRounds
	oldest       = time.Hour
)

// A Recorder keeps a History. Any goroutine may use it.
type Recorder struct {
	mu    sync.Mutex
	waits []recordedWait
	from  uint64
	since time.Duration
}

type recordedWait struct {
	round                 uint64
	waited, hidden, ended time.Duration
}

// Start says that the communicator is ready for use.
func (r *Recorder) Start() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.since = wait.Now()
}

// Add records a long wait that has just ended.
func (r *Recorder) Add(round uint64, waited, hidden time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.waits) == historyLength {
		r.dropOldest()
	}
	r.waits = append(r.waits, recordedWait{round, waited, hidden, wait.Now()})
}

func (r *Recorder) dropOldest() {
	r.from, r.since = r.waits[0].round+1, r.waits[0].ended
	r.waits = r.waits[:copy(r.waits, r.waits[1:])]
}

// History returns what has been recorded lately.
func (r *Recorder) History() History {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := wait.Now()
	for len(r.waits) > 0 && (now-r.waits[0].ended > oldest || now-r.waits[0].ended > historySpan && len(r.waits) > leastHistory) {
		r.dropOldest()
	}
	h := History{From: r.from, Span: now - r.since}
	for _, w := range r.waits {
		h.Rounds, h.Micros = append(h.Rounds, w.round), append(h.Micros, w.waited.Microseconds())
		h.Hidden = append(h.Hidden, w.hidden.Microseconds())
	}
	return h
}
