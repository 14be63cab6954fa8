package comm

import (
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// Stats is what one rank has done on a communicator.
type Stats struct {
	Cost              coll.Cost
	Calls, BytesSaved int64
	Last              *call.Description // of the last collective, or nil
	// Waited is all time spent waiting. WaitedForArrival is the part that passed before all ranks had made a collective call.
	Waited, WaitedForArrival time.Duration
}

// Stats returns this rank's counters. Any goroutine may call it, and it waits for no call.
func (c *Comm) Stats() (s Stats) {
	if c.Size() == 0 {
		return s
	}
	s = Stats{Cost: c.engine.Cost(), BytesSaved: c.engine.BytesSaved(), Calls: raw.Peek(&c.observer.calls), WaitedForArrival: raw.Peek(&c.observer.waitedForArrival)}
	s.Waited = c.times().Total
	isIdle := c.gate.tryHold(func() {
		if last := c.engine.Last(); last != nil {
			s.Last = &call.Description{Signature: last.Signature, Counts: last.Counts(), Alloc: last.InPlace()}
		}
	})
	if signature, isSet := c.engine.PeekLast(); !isIdle && isSet {
		s.Last = &call.Description{Signature: signature}
	}
	if e := c.messages.endpoint.Load(); e != nil {
		bytes, messages := e.Sent()
		s.Cost = s.Cost.Plus(coll.Cost{BytesSent: bytes, Messages: messages}, 1)
	}
	return s
}

// times adds up the waits of collectives and of messages.
func (c *Comm) times() wait.Times {
	times := c.waiter.Times()
	if e := c.messages.endpoint.Load(); e != nil {
		messages := e.Waiter.Times()
		times.Total, times.Share = times.Total+messages.Total, times.Share+messages.Share
	}
	// A wait that ends while this reads it is missed, or counted a little too long. The total must still never fall.
	for {
		most := c.observer.mostWaited.Load()
		if times.Total = max(times.Total, time.Duration(most)); c.observer.mostWaited.CompareAndSwap(most, int64(times.Total)) {
			return times
		}
	}
}

// Arrived records how long a round waited for all ranks to begin it.
func (m *monitor) Arrived(round uint64, waited time.Duration) {
	o := &m.comm.observer
	if o.waitedForArrival += waited; waited < status.LongWait {
		return
	}
	var hidden time.Duration
	if m.comm.waiter.Background {
		hidden = max(0, waited-m.comm.queue.blockedFor())
	}
	o.history.Add(round, waited, hidden)
}

// report describes the communicator for `hiercoll status`.
func (c *Comm) report() status.CommReport {
	r := status.CommReport{Key: c.path.Group.Key(), Name: c.Name(), Size: c.size, Started: c.Failures().Started.Load(), History: c.observer.history.History()}
	if c.path.Labels != nil {
		r.Name = "group " + c.path.Labels.Name()
	}
	if c.InCall() {
		r.Call, r.InCall = c.path.Labels.Text(raw.Peek(&c.monitor.signature)), c.waiter.Times().InCall
	}
	waits, _ := c.Failures().Stalled()
	for _, w := range waits {
		r.Waits = append(r.Waits, status.Wait{For: w.For, Idle: w.Idle, IsMessage: w.Round == 0})
		if w.Round > 0 {
			r.InCall = max(r.InCall, w.Idle)
		}
	}
	return r
}
