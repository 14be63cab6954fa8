package wait

import (
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// Park is Idle for a wait that must leave the thread to the process's other
// goroutines. It neither spins nor consults the Monitor, and lasts limit at most.
func (w *Waiter) Park(limit time.Duration) {
	w.idling = true
	if state := uint32(w.ringers) | asleepBit | pollBit; w.Bell.Word.Load() != state {
		w.armed = state
		w.Bell.Word.Store(state) // the caller must look once more before it is safe to sleep
	} else {
		w.OnSocket(w.Bell.Event, sys.Readable)
		sys.Park(w.sockets, limit)
		w.Bell.Event.Drain()
		w.armed = w.Bell.Word.Load()
	}
	w.clearBlockers()
}
