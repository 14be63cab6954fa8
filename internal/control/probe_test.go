package control

import (
	"net"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
)

// A process that ends resets the connections that it has not accepted, and the dialer may see that in place of success.
func TestTheHostOfADyingRankIsNotLost(t *testing.T) {
	for range 500 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		go listener.Close()
		p := New(Job{}, 0, ID{})
		p.AddPeers([]*Peer{{}, {ID: 1, Node: 1, Addr: listener.Addr().String()}})
		reach, err := p.probe(t.Context(), 1, time.Minute)
		if p.Close(); reach == failure.Unreachable {
			t.Fatal(err)
		}
	}
}
