package failure

import (
	"cmp"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

const (
	// publishAfter is how long a wait must last before other ranks can see it. Shorter waits skip that cost.
	publishAfter = 4 * time.Millisecond
	// inquireEvery is how often the inquiry is repeated for a wait that an outage has extended.
	inquireEvery = 5 * time.Second
	// maxAsking bounds the connections that a search has open.
	maxAsking = 32
	// LateData is how long retransmitted data may still arrive from a dead rank on another host.
	// End of file is no reliable signal: the rank's sockets stay open if it left a forked child behind.
	LateData = 15 * time.Second
)

// StuckGPU is the OwnFault of a wait for a stream.
const StuckGPU = "its GPU has not finished the work that it has queued; look for a kernel that never ends"

// An Operation is a collective, a message or work on a GPU that makes no progress.
type Operation struct {
	// Awaited are the ranks that it waits for.
	Awaited []int
	// Round and Call are set for a collective.
	Round uint64
	Call  call.Signature
	// Timeout, if not zero, overrides the Detector's timeout.
	Timeout time.Duration
	// Subject describes an operation that is not a collective, as in "rank 0 had 8 int32 to send to rank 1".
	Subject phrase.Phraser
	// OwnFault, if set, is the text with which a timeout blames this rank, unless some other rank does not answer.
	OwnFault string
	// Beside are this rank's other waits on the communicator. They only guide other ranks' searches.
	Beside []Waiting
}

// A Wait tracks the waits of one goroutine, one operation at a time. Only Detector must be set before use.
type Wait struct {
	Detector *Detector

	published bool
	lastIdle  time.Duration
	warned    bool
	timedOut  chan *fault.Fault // non-nil during the inquiry that follows the timeout
	excused   time.Duration     // after an outage, the idle time at which the next inquiry starts
}

// Stalled is called before each sleep, with the time for which op has made no progress. That time must exclude any suspension
// of this process. Stalled warns of a long wait, and returns a fault once the wait must end.
func (w *Wait) Stalled(idle time.Duration, op *Operation) *fault.Fault {
	if idle < w.lastIdle { // the operation has moved since
		w.End()
	}
	w.lastIdle = idle
	if idle < publishAfter && op.Beside == nil {
		return nil
	}
	d := w.Detector
	w.publish(idle, op)
	for _, rank := range op.Awaited {
		d.Watch(rank, idle)
		if f := d.silentForGood(rank, idle); f != nil && op.Round > 0 {
			return f
		}
	}
	timeout := cmp.Or(op.Timeout, d.Timeout())
	if !w.warned && idle >= config.WarnAfter(timeout) {
		w.warned = true
		subject := op.logField(d.Labels)
		d.inquire(idle, op, func(_ *fault.Fault, why phrase.Phrase) {
			d.Log.Warn(d.Labels.Sprintf("still waiting: %v", why), subject, zap.Duration("waited", idle.Round(time.Millisecond)))
		})
	}
	if w.timedOut == nil && timeout > 0 && idle >= max(timeout, w.excused) {
		timedOut := make(chan *fault.Fault, 1)
		w.timedOut = timedOut
		d.inquire(idle, op, func(f *fault.Fault, _ phrase.Phrase) { timedOut <- f })
	}
	select {
	case f := <-w.timedOut:
		if f == nil {
			w.timedOut, w.excused = nil, idle+min(timeout, inquireEvery)
		}
		return f
	default:
		return nil
	}
}

// End says that the operation has moved or ended. It costs nothing after a short wait.
func (w *Wait) End() {
	if w.published {
		w.Detector.waits.remove(w)
		*w = Wait{Detector: w.Detector}
	}
}

func (w *Wait) publish(idle time.Duration, op *Operation) {
	d := w.Detector
	all := []Waiting{d.byID(Waiting{op.Awaited, idle, op.Round, op.Call})}
	for _, other := range op.Beside {
		all = append(all, d.byID(other))
	}
	w.published = true
	d.waits.set(w, all)
}

func (d *Detector) byID(w Waiting) Waiting {
	w.For = slices.Compact(slices.Sorted(slices.Values(w.For)))
	for i, rank := range w.For {
		w.For[i] = d.Members[rank]
	}
	return w
}

func (op *Operation) logField(labels *phrase.Labels) zap.Field {
	if op.Subject != nil {
		return zap.String("message", labels.Text(op.Subject))
	}
	return zap.String("call", labels.Text(op.Call))
}

// silentForGood returns the fault of a dead rank once its last data can no longer arrive. It returns nil for a rank
// that has only closed the communicator: that rank still delivers its data, however long an outage delays it.
func (d *Detector) silentForGood(rank int, idle time.Duration) *fault.Fault {
	if d.Limit() == nil || idle < Grace {
		return nil
	}
	f := d.Gone(rank)
	if f == nil || f.Kind != fault.Died || !d.isLocal(rank) && idle < LateData {
		return nil
	}
	return f
}
