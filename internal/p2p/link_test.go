package p2p

import (
	"sync/atomic"
	"testing"

	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// A neighbour that knocked first has not mapped the relay's ring until it says hello.
// If the sender were told before that, it could leave, and the neighbour would give up.
func TestARelayWaitsForItsNeighboursHello(t *testing.T) {
	e, neighbour := &Endpoint{owed: 1}, &link{queue: []frame{{header: header{kind: hello}}}}
	neighbour.local, neighbour.out = true, shm.NewRingEnd(make([]byte, shm.RingBytes(64)), wait.Bell{Word: new(atomic.Uint32)})
	e.flush(neighbour)
	r := &relay{left: 3}
	if e.sendInNode(neighbour, frame{header: header{kind: eagerData, last: true}, relay: r}); r.left != 3 {
		t.Fatal("the message counts as passed on before the neighbour can read it")
	}
	e.handleFrame(neighbour, &header{kind: hello})
	if e.flush(neighbour); r.left != 2 {
		t.Error("the message was not passed on after the hello")
	}
}
