package hier

import "time"

// Stats is what one rank has done on a communicator, its set-up included.
type Stats struct {
	Cost
	Calls int64 `json:"calls"`
	// BytesSaved is how many more bytes would have been sent without [WithCompression].
	BytesSaved int64 `json:"bytes_saved,omitempty"`
	// Last is the last collective that ran, for [Comm.Explain]. During a call it may be that call, without Counts and Alloc.
	Last Call `json:"last"`

	// Waited is the time that collectives and messages have spent waiting for other ranks or for the
	// network, a wait in progress included. The first few microseconds of each wait are not counted.
	Waited time.Duration `json:"waited_ns"`
	// WaitedForArrival is the part of Waited in which a collective waited for all ranks to make
	// the call, once that wait has ended. It is near zero on a rank that the others wait for.
	WaitedForArrival time.Duration `json:"waited_for_arrival_ns"`
}

// Stats returns this rank's counters. Any goroutine may call it, during a call too.
func (c *Comm) Stats() Stats {
	s := c.core().Stats()
	stats := Stats{Cost: Cost(s.Cost), Calls: s.Calls, BytesSaved: s.BytesSaved, Waited: s.Waited, WaitedForArrival: s.WaitedForArrival}
	if s.Last != nil {
		stats.Last = callOf(s.Last)
	}
	return stats
}

// Name is what `hiercoll status` and the trace call the communicator. Unless it was set, that is
// "world", "world.2" for the second communicator that was made from the world, and so on.
func (c *Comm) Name() string { return c.core().Name() }

// SetName names the communicator on this rank. It keeps the first 128 bytes. Any goroutine may call it.
func (c *Comm) SetName(name string) { c.core().SetName(name) }
