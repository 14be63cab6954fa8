package transporttest

import (
	"fmt"
	"testing"

	"github.com/hiercoll/hiercoll/internal/wait"
)

func TestMemory(t *testing.T) {
	for _, window := range []int{0, 5000} {
		t.Run(fmt.Sprint("window ", window), func(t *testing.T) {
			Run(t, func(_ testing.TB, ranks []*Rank) {
				network := &Network{Window: window}
				for _, r := range ranks {
					r.Transport = network.Transport(r.Index)
				}
			})
		})
	}
}

func TestOneGoroutineDrivesAllRanks(t *testing.T) {
	var network Network
	var w wait.Waiter
	sender, data, into := network.Transport(4000), []byte("hello"), make([]byte, 5)
	if n, err := sender.Send(&w, 7, data); n != 0 || err != nil || network.Unread() != 5 {
		t.Fatalf("before its receive, a send gave %d, %v, with %d bytes unread", n, err, network.Unread())
	}
	if n, err := network.Transport(7).Recv(&w, 4000, into); n != 5 || err != nil || string(into) != "hello" {
		t.Fatalf("the receive gave %q, %v", into[:n], err)
	}
	if n, err := sender.Send(&w, 7, data); n != 5 || err != nil || network.Sent(4000) != 5 || network.Unread() != 0 {
		t.Fatalf("after its receive, the send gave %d, %v", n, err)
	}
}
