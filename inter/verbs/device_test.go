//go:build system

package verbs

import (
	"bytes"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys/ibv"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// realPort returns the Soft-RoCE port of the virtual machine in which .ci/suites/verbs runs these tests.
func realPort(t *testing.T) Port {
	if os.Getenv("RDMA_VM") == "" {
		t.Skip("it runs under scripts/rdma-vm: see .ci/suites/verbs")
	}
	kinds, err := FindKinds(&config.Values{Iface: "rxe0"})
	testkit.Need(t, err == nil, "the Soft-RoCE device rxe0")
	return kinds[0][0]
}

func TestDeviceContract(t *testing.T) {
	port := realPort(t)
	transporttest.Run(t, on(port))
	expectMany(t, port)
	// The device retries a send that finds no receive, so only this shows that the credits are right.
	count, err := os.ReadFile("/sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err")
	if string(count) != "0\n" {
		t.Errorf("sends that found no receive: %q, %v", count, err)
	}
}

func TestDeviceRefusesWritesOutsideTheLane(t *testing.T) {
	port := realPort(t)
	for name, aim := range map[string]func(*Transport) (target []byte, key uint32){
		"past the chunks": func(t *Transport) ([]byte, uint32) {
			return t.memory.chunks.Memory[transporttest.MemoryBytes-4:], t.memory.chunks.RemoteKey
		},
		"to the slots":  func(t *Transport) ([]byte, uint32) { return t.links[0].slots.Memory, t.links[0].slots.RemoteKey },
		"to the outbox": func(t *Transport) ([]byte, uint32) { return t.memory.leaving.Memory, t.memory.leaving.RemoteKey },
		"with the key of another lane": func(*Transport) ([]byte, uint32) {
			other := transportOf(pair(t, port)[0]).memory.chunks
			return other.Memory, other.RemoteKey
		},
	} {
		ranks := pair(t, port)
		target, key := aim(transportOf(ranks[1]))
		before := slices.Clone(target[:4])
		transportOf(ranks[0]).links[1].post(ibv.Request{
			ID: controlID, Op: ibv.Write, Data: []byte("trespass"), Inline: true, Address: uint64(raw.Address(target)), RemoteKey: key,
		})
		wantLinkError(t, ranks[0].Recv(1, []byte{0}), "remote access error")
		if !bytes.Equal(target[:4], before) {
			t.Errorf("a write %s landed", name)
		}
	}
}

func TestDeviceDataPathAllocatesNothing(t *testing.T) {
	ranks := pair(t, realPort(t))
	w := &wait.Waiter{Bell: wait.Bell{Word: new(atomic.Uint32)}}
	messages := [][2][]byte{{make([]byte, 8), make([]byte, 8)}, {make([]byte, 300_000), make([]byte, 300_000)}, {ranks[0].Memory[:50_000], ranks[1].Memory[:50_000]}}
	allocations := testing.AllocsPerRun(10, func() {
		for _, message := range messages {
			for out, in := message[0], message[1]; len(out)+len(in) > 0; {
				var sent, received int
				var sendErr, recvErr error
				if len(out) > 0 {
					sent, sendErr = ranks[0].Transport.Send(w, 1, out)
				}
				if len(in) > 0 {
					received, recvErr = ranks[1].Transport.Recv(w, 0, in)
				}
				out, in = out[sent:], in[received:]
				if sendErr != nil || recvErr != nil {
					t.Fatal(sendErr, recvErr)
				}
			}
		}
	})
	if allocations > 0 {
		t.Errorf("three messages allocate %v times", allocations)
	}
}

// A queue pair that is stopped drops all packets. This test only sleeps, so the suite runs it beside the others.
func TestIdleDeviceGivesUpOnASilentPeerAfterItsRetries(t *testing.T) {
	ranks := pair(t, realPort(t))
	transportOf(ranks[1]).links[0].queue.Stop()
	began := time.Now()
	wantLinkError(t, ranks[0].Send(1, []byte{1}), "retry counter exceeded")
	if t.Log("it took", time.Since(began)); time.Since(began) < 25*time.Second {
		t.Error("that is too soon")
	}
}
