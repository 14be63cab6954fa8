package shm

import (
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A payload of up to polledBytes is fetched along with each look at its flag, so that the two cross between
	// the cores together and not in turn. A flag in every line, as in NCCL's LL128 protocol, measured no faster.
	// With more lines, the reader would keep taking them from a writer that has not finished.
	polledBytes = 512
	// Of a longer payload, prefetchBytes are fetched once its flag is up. The processor then follows on by itself.
	prefetchBytes = 2 << 10
)

// spinUntil polls a flag for as long as spinning pays, and reports whether it came to count. With each look it fetches payload.
func spinUntil(w *wait.Waiter, flag *atomic.Uint64, count uint64, payload []byte) bool {
	for {
		if len(payload) > 0 {
			sys.Prefetch(payload)
		}
		if flag.Load() >= count {
			return true
		}
		if !w.Spin() {
			return false
		}
	}
}
