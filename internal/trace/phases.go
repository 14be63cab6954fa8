package trace

import (
	"encoding/json"
	"fmt"
	"time"
)

// A Phase is a part of a call. Some overlap, so all but the first have a track of their own.
type Phase int

// The phases.
const (
	SignatureExchange Phase = iota
	Reduce
	Network
	FanOut
	Messages
	numPhases
)

var phaseNames = [numPhases]string{"opening", "in the node", "between nodes", "fan-out", "messages"}

// Phases records the calls of one communicator. A nil Phases records nothing.
type Phases struct {
	file  *File
	track int // that of the calls; the phases' follow

	began, marked time.Time
	spans         [numPhases]struct{ from, to time.Time }
}

// NewPhases adds the tracks of a communicator of so many ranks.
func (f *File) NewPhases(ranks int) *Phases {
	if f == nil {
		return nil
	}
	f.mu.Lock()
	comm := f.tracks
	f.tracks++
	f.mu.Unlock()
	p := &Phases{file: f, track: 1 + comm*int(numPhases)}
	owner := fmt.Sprint("comm ", comm)
	if f.labels != nil {
		owner = "group " + f.labels.Group
	}
	for phase, name := range phaseNames {
		if Phase(phase) == SignatureExchange {
			name = fmt.Sprintf("calls (%d ranks)", ranks)
		}
		f.add(event{Name: "thread_name", Phase: "M", Thread: p.track + phase, Args: map[string]any{"name": owner + ": " + name}})
	}
	return p
}

// Begin starts a call.
func (p *Phases) Begin() {
	if p != nil {
		p.began = time.Now()
		p.marked = p.began
		clear(p.spans[:])
	}
}

// Mark gives the time since the last Mark to a phase, if that moved. It returns moved.
func (p *Phases) Mark(phase Phase, moved bool) bool {
	if p != nil {
		p.mark(phase, moved)
	}
	return moved
}

func (p *Phases) mark(phase Phase, moved bool) {
	now := time.Now()
	if span := &p.spans[phase]; moved && !p.began.IsZero() {
		span.to = now
		if span.from.IsZero() {
			span.from = p.marked
		}
	}
	p.marked = now
}

// End records the call, and each phase from its first work to its last.
func (p *Phases) End(name string, args map[string]any, failure error) {
	if p == nil || p.began.IsZero() {
		return
	}
	if failure != nil {
		args = map[string]any{"error": failure.Error()}
	}
	for key, value := range args {
		if text, isText := value.(string); isText && p.file.labels != nil {
			args[key] = p.file.labels.Text(text)
		}
	}
	events := []event{p.slice(name, p.track, p.began, time.Now())}
	events[0].Args = args
	for phase, span := range p.spans {
		if !span.from.IsZero() {
			events = append(events, p.slice(phaseNames[phase], p.track+phase, span.from, span.to))
		}
	}
	p.file.add(events...)
	p.began = time.Time{}
	if failure != nil { // the program may now exit without Close
		_ = p.file.flush(failureFlush) // Close reports it
	}
}

func (p *Phases) slice(name string, track int, from, to time.Time) event {
	start := p.began.UnixNano() + int64(from.Sub(p.began))
	return event{Name: name, Phase: "X", Thread: track, Start: microseconds(start % clockPeriod), Duration: microseconds(int64(to.Sub(from)))}
}

// Times are the wall clock's, modulo clockPeriod: readers parse them as float64
// microseconds, and a whole Unix time would lose the nanoseconds.
const clockPeriod = int64(100 * 24 * time.Hour)

func microseconds(nanoseconds int64) json.Number {
	return json.Number(fmt.Sprintf("%d.%03d", nanoseconds/1000, nanoseconds%1000))
}
