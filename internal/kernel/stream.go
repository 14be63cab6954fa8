package kernel

import (
	"time"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Measured with ping-pong and Bcast on Zen 3.
const (
	cacheLine = 64
	// A shorter copy does not repay the wait for its stores to reach memory.
	minStream = 8 << 10
	// Of so many copies, two are timed: one of each kind.
	probeEvery = 32
	// Under one L3 cache, an ordinary copy takes up to 1.6 times as long as a streamed one, and its reader gains more than that.
	streamFactor = 1.9
)

// A Streamer copies data that one other core will read, by the faster of two ways.
//
// Where the cores share no cache, as between chiplets, a line takes 2.5 times as long to go from one core to the
// other as through memory. Non-temporal stores send it that way. Under one cache they take up to twice as long.
// A virtual machine shows no chiplets, and ranks may move, so the Streamer keeps timing both ways.
type Streamer struct {
	copies           uint
	streams          bool
	cached, streamed probes
}

// Probes are the nanoseconds for each byte of the last two timed copies. The lower counts, since an interrupt may have hit the other.
type probes [2]float64

func (p *probes) take(streams bool, dst, src []byte) {
	began := time.Now()
	copyBy(streams, dst, src)
	p[0], p[1] = float64(time.Since(began))/float64(len(src)), p[0]
}

// Copy copies src to the start of dst, which it does not overlap.
func (s *Streamer) Copy(dst, src []byte) {
	if len(src) < minStream || !canStream || raw.Address(dst)%cacheLine != 0 {
		Copy(dst, src)
		return
	}
	switch s.copies++; s.copies % probeEvery {
	case 1:
		s.cached.take(false, dst, src)
	case 2:
		s.streamed.take(true, dst, src)
		s.streams = min(s.cached[0], s.cached[1]) > streamFactor*min(s.streamed[0], s.streamed[1])
	default:
		copyBy(s.streams, dst, src)
	}
}

func copyBy(streams bool, dst, src []byte) {
	whole := 0
	if streams {
		whole = len(src) &^ (cacheLine - 1)
		streamLines(dst[:whole], src[:whole])
	}
	Copy(dst[whole:], src[whole:])
}
