package trace

import (
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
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
	ranks int

	marked time.Time
	spans  [numPhases]struct{ from, to time.Time }

	// The goroutine in the call writes these, and the file's looks at them.
	mu      sync.Mutex
	began   time.Time
	kind    call.Kind
	shownAt time.Duration // how long the call had lasted when the file was last told of it, or 0
}

// NewPhases adds the tracks of a communicator of so many ranks.
func (f *File) NewPhases(name string, ranks int) *Phases {
	if f == nil {
		return nil
	}
	f.mu.Lock()
	p := &Phases{file: f, track: 1 + f.tracks*int(numPhases), ranks: ranks}
	f.tracks, f.open[p] = f.tracks+1, true
	f.mu.Unlock()
	if labels := f.owner.Labels; labels != nil {
		name = "group " + labels.Name()
	}
	p.Rename(name)
	return p
}

// Rename labels the tracks. Any goroutine may call it.
func (p *Phases) Rename(owner string) {
	if p == nil {
		return
	}
	for phase, name := range phaseNames {
		if Phase(phase) == SignatureExchange {
			name = fmt.Sprintf("calls (%d ranks)", p.ranks)
		}
		p.file.add(event{Name: "thread_name", Phase: "M", Thread: p.track + phase, Args: map[string]any{"name": owner + ": " + name}})
	}
}

// Close says that there will be no more calls.
func (p *Phases) Close() {
	if p != nil {
		p.file.mu.Lock()
		defer p.file.mu.Unlock()
		delete(p.file.open, p)
	}
}

// Begin starts a call.
func (p *Phases) Begin(kind call.Kind) {
	if p != nil {
		p.begin(kind)
	}
}

func (p *Phases) begin(kind call.Kind) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.began, p.kind = time.Now(), kind
	p.marked = p.began
	clear(p.spans[:])
}

// showIfLong writes the beginning of a call that has lasted. If its end never comes, Perfetto
// draws it up to the trace's last event. So it also marks, ever more seldom, that the call goes on.
func (p *Phases) showIfLong() {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if p.began.IsZero() || now.Sub(p.began) <= max(flushAfter, p.shownAt+p.shownAt/4) {
		return
	}
	if p.shownAt == 0 {
		p.file.add(event{Name: p.kind.String(), Phase: "B", Thread: p.track, Start: p.stamp(p.began)})
	}
	p.shownAt = now.Sub(p.began)
	p.file.add(event{Name: "still in the call", Phase: "i", Thread: p.track + int(Messages), Start: p.stamp(now)})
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

// End records the call, and each phase from its first work to its last. Failure is its error, if it has one.
func (p *Phases) End(name string, args map[string]any, failure string) {
	if p == nil || p.began.IsZero() {
		return
	}
	if failure != "" {
		args = map[string]any{"error": failure}
	}
	p.mu.Lock()
	events := []event{p.slice(name, p.track, p.began, time.Now())}
	if p.shownAt > 0 {
		events[0] = event{Name: name, Phase: "E", Thread: p.track, Start: p.stamp(time.Now())}
	}
	events[0].Args = args
	for phase, span := range p.spans {
		if !span.from.IsZero() {
			events = append(events, p.slice(phaseNames[phase], p.track+phase, span.from, span.to))
		}
	}
	p.file.add(events...)
	p.began, p.shownAt = time.Time{}, 0
	p.mu.Unlock()
	if failure != "" { // the program may now exit without Close
		_ = p.file.flush(failureFlush) // Close reports it
	}
}

// AddCall records a call of the program that has just ended, on a track apart from those of the communicators. Any goroutine may call it.
func (f *File) AddCall(name string, took time.Duration, args map[string]any) {
	if f != nil {
		began := time.Now().Add(-took)
		call := (&Phases{began: began}).slice(name, 0, began, began.Add(took))
		call.Args = args
		f.add(call)
	}
}

func (p *Phases) slice(name string, track int, from, to time.Time) event {
	return event{Name: name, Phase: "X", Thread: track, Start: p.stamp(from), Duration: microseconds(int64(to.Sub(from)))}
}

func (p *Phases) stamp(t time.Time) json.Number {
	return microseconds((p.began.UnixNano() + int64(t.Sub(p.began))) % clockPeriod)
}

// Times are the wall clock's, modulo clockPeriod: readers parse them as float64
// microseconds, and a whole Unix time would lose the nanoseconds.
const clockPeriod = int64(100 * 24 * time.Hour)

func microseconds(nanoseconds int64) json.Number {
	return json.Number(fmt.Sprintf("%d.%03d", nanoseconds/1000, nanoseconds%1000))
}
