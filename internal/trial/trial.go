// Package trial tests a fast path at start-up, before the path carries a program's data.
// RDMA, multicast, CUDA IPC and GPUDirect each describe their [Trial], and [Trial.Run] does the rest.
//
// The ranks go through a trial in turns. In each turn, every rank runs one stage, and then all ranks allgather the results.
// So all reach the same verdict, and a rank that fails or dies ends the trial as it would end any collective.
package trial

import (
	"encoding/json"
	"errors"
	"slices"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/step"
)

// maxObjection bounds the length of an Objection's text, in bytes.
const maxObjection = 1024

// A Trial lists the stages to run, the fallbacks, and the warnings to log. A way is one configuration to try. The zero Trial tries nothing.
type Trial struct {
	// Ranks pass or fail together. One communicator may have several such groups, as in a Split.
	Ranks []int
	// Stages run in order. Each begins once all of Ranks have passed the one before.
	Stages []Stage

	// Fallbacks is how many more ways this rank can try if the first fails. The stages restart while any of Ranks has a way left.
	Fallbacks int
	// Undo, if set, releases what the stages of a failed way have made.
	Undo func()

	// Next is the warning that another way will be tried. Otherwise is the warning that all have failed.
	Next      func(last Objection) phrase.Phrase
	Otherwise func(all []Objection) phrase.Phrase
	// IsRequired makes Run return Otherwise as an error.
	IsRequired bool
	// The first of Ranks writes the warnings to Log.
	Log    *zap.Logger
	Labels *phrase.Labels
}

// A Stage is one part of a Trial.
type Stage struct {
	// Do runs the stage, and returns why it failed on this rank (an objection), or nil. See also Fatal.
	Do func(*Attempt) error
	// Retries is how often the stage is repeated before an objection counts.
	Retries int
	// IsProbe says that an objection only shows that the hardware is missing or turned off. That deserves no warning.
	IsProbe bool
}

// An Attempt is one run of a Stage.
type Attempt struct {
	// Way and Retry count from 0.
	Way, Retry int
	// Note, if the stage sets it, is passed to the next stage of all of Ranks: see Notes.
	Note any

	notes []json.RawMessage
}

// Notes returns what each of the trial's Ranks set as its Note in the stage before.
func Notes[T any](a *Attempt) []T {
	notes := make([]T, len(a.notes))
	for i, note := range a.notes {
		_ = json.Unmarshal(note, &notes[i]) // Run has written it
	}
	return notes
}

// An Objection is why a way has failed.
type Objection struct {
	Rank int
	Why  phrase.Phrase
}

type fatalError struct{ error }

// Fatal marks an error that no fallback can fix, so that it fails the whole call. Fatal(nil) is nil.
func Fatal(err error) error {
	if err == nil {
		return nil
	}
	return fatalError{err}
}

// Run returns the objection to each way that has failed, and whether one has then passed.
// All ranks of the call must run it, also those with nothing to try.
func (t *Trial) Run(c step.Call) (objections []Objection, hasPassed bool, err error) {
	stages, attempt := t.Stages, &Attempt{}
	for {
		var own error
		if len(stages) > 0 {
			if err := c.ExpectRound(); err != nil {
				return nil, false, err
			}
			own = stages[0].Do(attempt)
		}
		if fatal, isFatal := errors.AsType[fatalError](own); isFatal {
			return nil, false, fatal.error
		}
		result, err := t.gather(c, status{IsLast: len(stages) <= 1, HasFallback: attempt.Way < t.Fallbacks}, own, attempt.Note)
		if err != nil {
			return nil, false, err
		}
		switch attempt.Note = nil; {
		case len(stages) == 0:
		case result.objection == nil:
			stages, attempt = stages[1:], &Attempt{Way: attempt.Way, notes: result.notes}
			hasPassed = len(stages) == 0
		case attempt.Retry < stages[0].Retries:
			attempt.Retry++
		default:
			objections = append(objections, *result.objection)
			if err := t.abandonWay(c, stages[0], objections, result.hasFallback); err != nil {
				return nil, false, err
			}
			if stages, attempt = nil, (&Attempt{Way: attempt.Way + 1}); result.hasFallback {
				stages = t.Stages
			}
		}
		if result.isLastTurn {
			return objections, hasPassed, nil
		}
	}
}

// abandonWay undoes a way that failed at the given stage, and logs a warning. It returns an error if a required trial has no way left.
func (t *Trial) abandonWay(c step.Call, at Stage, objections []Objection, hasFallback bool) error {
	if t.Undo != nil {
		t.Undo()
	}
	last, level := objections[len(objections)-1], zap.WarnLevel
	if at.IsProbe {
		level = zap.InfoLevel
	}
	switch {
	case !hasFallback && t.IsRequired:
		return fault.New(fault.System, last.Rank, "%v", t.Otherwise(objections))
	case c.Rank() != t.Ranks[0]:
	case hasFallback:
		t.Log.Log(level, t.Labels.Text(t.Next(last)))
	default:
		t.Log.Log(level, t.Labels.Text(t.Otherwise(objections)))
	}
	return nil
}

// A status is what every rank contributes after each turn. Reports are gathered too only if some rank has an objection or a note.
type status struct{ IsLast, HasFallback, Objects, HasNote bool }

type report struct {
	Why       phrase.Phrase `json:",omitempty"`
	IsTimeout bool          `json:",omitempty"`
	Note      json.RawMessage
}

// A turnResult sums up one turn over the trial's Ranks.
type turnResult struct {
	objection   *Objection
	notes       []json.RawMessage
	hasFallback bool
	isLastTurn  bool // for all ranks of the call
}

// gather collects the ranks' errors and notes. Of several errors, it takes the most specific.
func (t *Trial) gather(c step.Call, own status, objection error, note any) (result turnResult, err error) {
	own.Objects, own.HasNote = objection != nil, note != nil
	all, err := step.Allgather(c, own)
	if err != nil {
		return result, err
	}
	result.isLastTurn = !slices.ContainsFunc(all, func(s status) bool { return !s.IsLast || s.Objects })
	if !slices.ContainsFunc(all, func(s status) bool { return s.Objects || s.HasNote }) {
		return result, nil
	}
	ownReport := report{IsTimeout: errors.Is(objection, errNothingArrived)}
	ownReport.Note, _ = json.Marshal(note) // plain data cannot fail
	if objection != nil {
		ownReport.Why = phrase.Of("%v", objection).Shorten(maxObjection)
	}
	reports, err := step.AllgatherJSON(c, ownReport)
	if err != nil {
		return result, err
	}
	for _, rank := range t.Ranks {
		result.notes, result.hasFallback = append(result.notes, reports[rank].Note), result.hasFallback || all[rank].HasFallback
		// A rank that only timed out was probably waiting for one that has a specific error.
		if best := result.objection; all[rank].Objects && (best == nil || reports[best.Rank].IsTimeout && !reports[rank].IsTimeout) {
			result.objection = &Objection{rank, reports[rank].Why}
		}
	}
	return result, nil
}
