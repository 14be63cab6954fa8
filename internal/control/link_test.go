package control

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

type idleOwner struct{}

func (idleOwner) InCall() bool                 { return false }
func (idleOwner) Wake()                        {}
func (idleOwner) Completed(int) (uint64, bool) { return 0, false }

// twoNodes returns the worlds of two ranks that have no link yet.
func twoNodes(t *testing.T) (worlds [2]*Group) {
	job, peers := Job{Credential: wire.Credential{Key: wire.Key(rand.Text())}}, []*Peer{{}, {ID: 1, Node: 1}}
	for rank := range worlds {
		m, err := Listen(job, peers[rank], ID{}, "127.0.0.1")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(m.Close)
		m.AddPeers(peers)
		world := m.World()
		worlds[rank] = world
		world.Start(failure.Setup{Owner: idleOwner{}, Rank: rank, Members: []int{0, 1}})
		t.Cleanup(world.Leave)
	}
	return worlds
}

func TestConnectWaitsUntilThePeerWouldTellItsFailure(t *testing.T) {
	worlds := twoNodes(t)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	worlds[1].plane.mu.Lock() // it can shake hands, but not take the link in
	err := worlds[0].Connect(ctx)
	worlds[1].plane.mu.Unlock()
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("Connect returned %v", err)
	}
}

func TestARankThatGivesUpALinkIsNotDead(t *testing.T) {
	worlds := twoNodes(t)
	conn, err := worlds[0].plane.dial(t.Context(), 1, request{Purpose: forOutlet})
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.Close()
	time.Sleep(200 * time.Millisecond)
	if f := worlds[1].Failures.Limit(); f != nil {
		t.Error(f)
	}
}

func TestARankThatFailsUnlinkedStillSaysWhy(t *testing.T) {
	worlds := twoNodes(t)
	worlds[0].Failures.Revoke(fault.New(fault.Invalid, 0, "its own mistake"))
	worlds[0].SpreadFailure()
	worlds[0].plane.Close()
	testkit.Eventually(worlds[1].Failures.Revoked)
	if f := worlds[1].Failures.Limit(); f == nil || f.Kind != fault.Invalid {
		t.Errorf("the other rank has heard %v", f)
	}
}

// A rank that is closing has left its world, but still answers calls.
func TestARankThatIsClosingIsNeitherLostNorCrashed(t *testing.T) {
	endOf := func(t *testing.T, node int, call func(*Group)) *fault.Fault {
		worlds := twoNodes(t)
		worlds[0].plane.Peer(1).Node = node
		worlds[1].Leave()
		call(worlds[0])
		testkit.Eventually(func() bool { return worlds[0].Failures.Gone(1) != nil })
		return worlds[0].Failures.Gone(1)
	}
	for node, name := range []string{"unix", "tcp"} {
		t.Run(name, func(t *testing.T) {
			if f := endOf(t, node, func(g *Group) { g.RequestConnect(1, "tcp", nil) }); f == nil || f.Kind != fault.Left {
				t.Errorf("a connect request found: %v", f)
			}
			var watchers sync.WaitGroup
			defer watchers.Wait()
			for range 20 { // the link ends with EOF or with a reset
				watchers.Go(func() {
					if f := endOf(t, node, func(g *Group) { g.Failures.Watch(1, time.Minute) }); !strings.Contains(fmt.Sprint(f), "or closed the communicator") {
						t.Errorf("watching found: %v", f)
					}
				})
			}
		})
	}
}

// Messages end only once the communicator is revoked. Without that, a sender waits for its timeout.
func TestARankThatCannotTakeACallEndsMessagesToo(t *testing.T) {
	worlds := twoNodes(t)
	if err := worlds[0].Connect(t.Context()); err != nil {
		t.Fatal(err)
	}
	worlds[1].plane.revokeAll(syscall.EMFILE)
	testkit.Eventually(worlds[0].Failures.Revoked)
	if f := worlds[0].Failures.Limit(); !worlds[0].Failures.Revoked() || f.Rank != 1 || !strings.Contains(f.Error(), "ulimit -n") {
		t.Errorf("the other rank has heard %v", f)
	}
}
