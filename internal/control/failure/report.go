package failure

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

// Waits holds the stalled operations of all of a rank's communicators, for other ranks to ask about.
type Waits struct {
	mu  sync.Mutex
	all map[*Wait]publishedWait

	// Publishing a wait sets isWatching, and the next collective clears it and records the time. So most collectives read no clock.
	isWatching     atomic.Bool
	lastCollective time.Duration
	// CallCount sets wantsCall. The rank's next call of any kind clears it and increments calls.
	wantsCall atomic.Bool
	calls     atomic.Uint64

	outageOver time.Duration // see NoteOutage
	shrinks    map[string]Shrink
}

type publishedWait struct {
	detector *Detector
	waits    []Waiting
	// When the wait was first published, and last published.
	since, at time.Duration
}

// longestStep is how long after its last collective a rank still counts as making collectives: see Stalled.
const longestStep = 30 * time.Second

// maxReported bounds the size of a Report, in waits and the ranks that they name.
const maxReported = 512

func (r *Waits) set(w *Wait, waits []Waiting) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.all == nil {
		r.all = map[*Wait]publishedWait{}
	}
	now := wait.Now()
	r.all[w] = publishedWait{w.Detector, waits, cmp.Or(r.all[w].since, now), now}
	r.isWatching.Store(true)
}

// NoteCollective records that this rank begins a collective.
func (d *Detector) NoteCollective() {
	if d.waits.isWatching.Load() {
		d.waits.noteCollective()
	}
}

// NoteCall says that this rank begins a collective or a message.
func (d *Detector) NoteCall() {
	if d.waits.wantsCall.Load() {
		d.waits.wantsCall.Store(false)
		d.waits.calls.Add(1)
	}
}

// CallCount returns a number that differs from the previous result if the rank has since begun a call, on any communicator.
func (d *Detector) CallCount() uint64 {
	d.waits.wantsCall.Store(true)
	return d.waits.calls.Load()
}

// NoteOutage records that a host has been silent for the given time. TCP's retransmission backoff doubles up to two minutes, so data can stall
// as long again after the outage. Until then, a wait times out only if it is for a rank that has stopped or ended.
func (r *Waits) NoteOutage(length time.Duration) {
	const longestBackoff, nextLook = 2 * time.Minute, 10 * time.Second
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outageOver = max(r.outageOver, wait.Now()+min(length, longestBackoff)+nextLook)
}

func (r *Waits) sawOutage() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return wait.Now() < r.outageOver
}

func (r *Waits) noteCollective() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.isWatching.Store(false)
	r.lastCollective = wait.Now()
}

func (r *Waits) remove(w *Wait) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.all, w)
}

// Stalled lists the communicator's operations that wait for other ranks, with current idle times. It leaves out listeners:
// messages that stay pending while the rank keeps making collectives, and so do not delay the program.
func (d *Detector) Stalled() (waits []Waiting, hasListener bool) {
	d.waits.mu.Lock()
	defer d.waits.mu.Unlock()
	for _, published := range d.waits.all {
		for _, w := range published.waits {
			if published.detector == d && len(w.For) > 0 && w.Idle != Lasting && len(waits) < maxReported {
				w.For, w.Idle = w.For[:min(len(w.For), maxReported)], w.Idle+wait.Now()-published.at
				if w.Round == 0 && d.waits.lastCollective > max(published.since, wait.Now()-min(w.Idle, longestStep)) {
					hasListener = true
				} else {
					waits = append(waits, w)
				}
			}
		}
	}
	return waits, hasListener
}

// Report answers another rank's inquiry about d's communicator. d is nil if this rank has closed that communicator.
func (r *Waits) Report(d *Detector) Report {
	report := Report{Closed: d == nil, SawOutage: r.sawOutage()}
	if d != nil {
		report.Closed, report.Started, report.InCall = d.hasDeparted(), d.Started.Load(), d.isInCall()
	}
	var all []Waiting
	r.mu.Lock()
	report.Shrinks = slices.Collect(maps.Values(r.shrinks))
	for _, published := range r.all {
		for _, w := range published.waits {
			if published.detector != d {
				w.Round = 0
			}
			if len(w.For) > 0 || w.Round > 0 {
				all = append(all, w)
			}
		}
	}
	r.mu.Unlock()
	slices.SortFunc(all, func(a, b Waiting) int { return cmp.Or(cmp.Compare(b.Round, a.Round), cmp.Compare(b.Idle, a.Idle)) })
	for room := maxReported; len(all) > 0 && room > 0; all = all[1:] {
		all[0].For = all[0].For[:min(len(all[0].For), room)]
		report.Waits, room = append(report.Waits, all[0]), room-1-len(all[0].For)
	}
	return report
}
