package wait

import (
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// A Bell wakes one rank.
//
// Word is zero while the rank is awake. Before the rank sleeps it stores there
// whom it waits for, and then looks once more at their flags. A ringer raises
// its flag and then looks at Word. Both orders are sequentially consistent, so
// at least one of the two sees the other, and no wake-up is lost.
//
//	bits 0-29  the local ranks waited for, modulo 30
//	bit 30     always set by a sleeper
//	bit 31     the rank sleeps on sockets too, so it wakes by Event, not by futex
type Bell struct {
	Word  *atomic.Uint32
	Event sys.FD
	// Sleepers, if not nil, counts the ranks of a node whose Word may be set. A rank
	// adds itself before that last look, so a ringer that finds none need not ring.
	Sleepers *atomic.Uint32
}

const (
	rankBits  = 30
	asleepBit = 1 << 30
	pollBit   = 1 << 31
)

// A Ringer says who rings a Bell.
type Ringer uint32

// Anyone wakes a sleeper whatever it waits for.
const Anyone Ringer = asleepBit

// LocalRank is the Ringer of one of a node's ranks.
func LocalRank(index int) Ringer { return 1 << (index % rankBits) }

// Ring wakes the rank if it sleeps waiting for ringer.
func (b Bell) Ring(ringer Ringer) {
	if b.Word.Load()&uint32(ringer) != 0 {
		b.wake()
	}
}

func (b Bell) wake() {
	switch state := b.Word.Swap(0); {
	case state&pollBit != 0:
		b.Event.Signal()
	case state != 0:
		sys.FutexWake(b.Word)
	}
}
