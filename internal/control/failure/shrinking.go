package failure

import (
	"context"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// After a failure, rank A may be in Shrink while rank B waits for A on a second communicator, so that B never calls Shrink.
// This file finds such deadlocks, and fails B's call.

// heldAfter is how long a call must have waited, before the ranks that it waits for are asked.
const heldAfter = 100 * time.Millisecond

// A Shrink describes a call of Shrink that a rank makes after a failure.
type Shrink struct {
	Group string // the communicator's key
	// Culprit is the ID of the rank that caused the failure, or fault.NoRank. Cause is the failure's text.
	Culprit int
	Cause   string
}

// NoteShrink adds s to this rank's Reports, until end is called.
func (r *Waits) NoteShrink(s Shrink) (end func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.shrinks == nil {
		r.shrinks = map[string]Shrink{}
	}
	r.shrinks[s.Group] = s
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.shrinks, s.Group)
	}
}

// Awaiting lists the Detectors that have an operation stalled on a rank for which isOne is true.
func (r *Waits) Awaiting(isOne func(id int) bool) (detectors []*Detector) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, published := range r.all {
		if slices.ContainsFunc(published.waits, func(w Waiting) bool { return slices.ContainsFunc(w.For, isOne) }) {
			detectors = append(detectors, published.detector)
		}
	}
	return detectors
}

// RevokeIfHeldBy revokes the communicator if a call waits for a rank that has not made the call because it is shrinking the given group.
// Otherwise it returns the IDs of the ranks that have been awaited for heldAfter and are themselves waiting.
func (d *Detector) RevokeIfHeldBy(ctx context.Context, group string) (awaited []int) {
	waits, _ := d.Stalled()
	for _, w := range waits {
		if w.Idle < heldAfter || d.Revoked() {
			continue
		}
		for i, report := range d.askAll(ctx, w.For) {
			at := slices.IndexFunc(report.Shrinks, func(s Shrink) bool { return s.Group == group })
			if at >= 0 && !report.InCall && (w.Round == 0 || report.Started < w.Round) {
				d.Revoke(d.heldBy(w.For[i], report.Shrinks[at]))
				return nil
			} else if len(report.Waits) > 0 {
				awaited = append(awaited, w.For[i])
			}
		}
	}
	return awaited
}

func (d *Detector) heldBy(id int, s Shrink) *fault.Fault {
	f := fault.New(fault.Left, slices.Index(d.Members, s.Culprit), "this call waits for rank %d, which has called Shrink on another communicator; "+
		"call Shrink too. A call had failed: %s", phrase.Rank(d.rankOf[id]), s.Cause)
	if f.Rank == fault.NoRank && s.Culprit != fault.NoRank {
		f.Outsider = &s.Culprit
	}
	return f
}
