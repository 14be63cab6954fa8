package transporttest

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// MemoryBytes is the size of a Rank's Memory.
	MemoryBytes = 4 << 20
	// patience is how long nothing may move, before a test calls that a hang.
	patience = time.Minute
)

// A Rank is a goroutine that stands for the leader of a node.
type Rank struct {
	Index, Size int
	Group       *control.Group
	// Memory stands for the node's segment. It is not Go's.
	Memory    []byte
	Transport inter.Transport
	// Sleeps counts the times that the rank has gone to sleep.
	Sleeps int

	waiter wait.Waiter
}

// A Factory gives each rank its Transport.
type Factory func(t testing.TB, ranks []*Rank)

// Start returns ranks that reach each other over loopback. They are closed when the test ends.
// They encrypt if the test's name says so.
func Start(t testing.TB, size int, factory Factory) []*Rank {
	t.Helper()
	job := control.Job{Credential: wire.Credential{Key: wire.Key(t.TempDir())}}
	if strings.Contains(t.Name(), "Encrypted") {
		job.Encrypt = config.On
	}
	ranks, peers, members := make([]*Rank, size), make([]*control.Peer, size), make([]int, size)
	planes := make([]*control.Plane, size)
	for i := range ranks {
		event, eventErr := sys.NewEvent()
		memory, mapErr := mmap.MapRegion(nil, MemoryBytes, mmap.RDWR, mmap.ANON, 0)
		peers[i] = &control.Peer{ID: i, Node: i}
		plane, err := control.Listen(job, peers[i], control.ID{}, "127.0.0.1")
		if err := errors.Join(eventErr, mapErr, err); err != nil {
			t.Fatal(err)
		}
		group := plane.World()
		r := &Rank{Index: i, Size: size, Group: group, Memory: memory}
		r.waiter = wait.Waiter{Bell: wait.Bell{Word: new(atomic.Uint32), Event: event}, Monitor: owner{r}, Goroutines: true}
		planes[i], ranks[i], members[i] = plane, r, i
		t.Cleanup(func() {
			if r.Transport != nil {
				r.Transport.Close()
			}
			group.Leave()
			plane.Close()
			event.Close()
			_ = memory.Unmap() // it was only scratch
		})
	}
	for i, r := range ranks {
		planes[i].AddPeers(peers)
		r.Group.Start(failure.Setup{Owner: owner{r}, Rank: r.Index, Members: members})
	}
	factory(t, ranks)
	return ranks
}

// Each runs body on every rank at once, and fails the test if any returns an error.
func Each(t testing.TB, ranks []*Rank, body func(r *Rank) error) {
	t.Helper()
	errs := make([]error, len(ranks))
	var running sync.WaitGroup
	for i, r := range ranks {
		running.Go(func() {
			if err := body(r); err != nil {
				errs[i] = fmt.Errorf("rank %d: %w", r.Index, err)
			}
		})
	}
	running.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Send sends one message, and waits until that is done.
func (r *Rank) Send(to int, data []byte) error { return r.Exchange(to, data, 0, nil) }

// Recv receives one message.
func (r *Rank) Recv(from int, into []byte) error { return r.Exchange(0, nil, from, into) }

// Exchange is Send and Recv at the same time.
func (r *Rank) Exchange(to int, out []byte, from int, in []byte) error {
	return r.Until(func(w *wait.Waiter) (moved, done bool, err error) {
		var sent, received int
		if len(out) > 0 {
			sent, err = r.Transport.Send(w, to, out)
		}
		if len(in) > 0 && err == nil {
			received, err = r.Transport.Recv(w, from, in)
		}
		out, in = out[sent:], in[received:]
		return sent+received > 0, len(out)+len(in) == 0, err
	})
}

// Until repeats try, and waits in between as a collective does.
func (r *Rank) Until(try func(w *wait.Waiter) (moved, done bool, err error)) error {
	defer r.waiter.Moved()
	for {
		moved, done, err := try(&r.waiter)
		if done || err != nil {
			return err
		}
		if err := r.waiter.Turn(moved); err != nil {
			return err
		}
	}
}

// An owner is a rank's wait.Monitor and control.Owner.
type owner struct{ *Rank }

func (owner) Check() error                 { return nil }
func (owner) Completed(int) (uint64, bool) { return 0, false }
func (owner) InCall() bool                 { return false }
func (o owner) Wake()                      { o.waiter.Bell.Ring(wait.Anyone) }

func (o owner) Stalled(idle time.Duration, _ []int) error {
	o.Sleeps++
	if idle > patience {
		return fmt.Errorf("nothing has moved for %v", patience)
	}
	return nil
}
