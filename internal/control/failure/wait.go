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
	// publishAfter spares short waits the cost of being shown to other ranks.
	publishAfter = 4 * time.Millisecond
	// inquireEvery is how often a wait that an outage has excused is looked into again.
	inquireEvery = 5 * time.Second
	// maxAsking bounds the connections that a search has open.
	maxAsking = 32
	// LateData is how long data may still come from a dead rank on another host, since lost
	// packets are sent again. Its sockets do not say: they stay open if it left a forked child behind.
	LateData = 15 * time.Second
)

// An Operation is a collective, a message or work on a GPU that makes no progress.
type Operation struct {
	// Awaited are the ranks that it waits for.
	Awaited []int
	// Round and Call are set for a collective.
	Round uint64
	Call  call.Signature
	// Timeout, if not zero, takes the place of the Detector's.
	Timeout time.Duration
	// Subject words any other operation, as in "rank 0 had 8 int32 to send to rank 1".
	Subject phrase.Phraser
	// OwnFault, if set, blames this rank in these words, unless some rank does not answer.
	OwnFault string
	// Beside are this rank's other waits on the communicator. They only guide other ranks' searches.
	Beside []Waiting
}

// A Wait follows one goroutine's waiting, one operation after another. Its zero value needs only the Detector.
type Wait struct {
	Detector *Detector

	published bool
	lastIdle  time.Duration
	warned    bool
	timedOut  chan *fault.Fault // non-nil during the inquiry that follows the timeout
	excused   time.Duration     // the idle time before which there is no other
}

// Stalled is told, before each sleep, for how long an operation has not moved. Time for which this process
// was suspended must not count. It warns of a long wait, and returns the fault that ends one that lasts too long.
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

// silentForGood returns the death of a rank that has been awaited for longer than its last data can take.
// One that has only left still sends that data, however long an outage delays it.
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
