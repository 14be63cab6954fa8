package wait

import (
	"runtime"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// A GPU wakes nobody. A wait for it yields for deviceSpin, and then naps for a share of the time that it has lasted.
const (
	deviceSpin = 2 * time.Millisecond
	napShare   = 32
	longestNap = 500 * time.Microsecond
)

// offerCore lets the goroutine run that queues the GPU's work.
func offerCore() {
	runtime.Gosched()
	sys.Yield()
}

func napAfter(waited time.Duration) time.Duration {
	return min(max(waited, deviceSpin)/napShare, longestNap)
}

// ForDevice is the wait for a GPU outside a collective. It asks isOver, with the time so far, until that says so or fails.
func ForDevice(isOver func(waited time.Duration) (bool, error)) error {
	var stopwatch Stopwatch
	for {
		waited := stopwatch.Elapsed()
		if over, err := isOver(waited); over || err != nil {
			return err
		}
		if waited < deviceSpin {
			offerCore()
		} else {
			sys.Nap(napAfter(waited))
		}
	}
}
