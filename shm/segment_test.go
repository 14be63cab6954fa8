package shm

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// firstNode returns the ranks of a layout's first node, on one segment. Odd ranks are on another NUMA node.
func firstNode(spec string) (nodes []*Node, memory []byte) {
	nodeOf, _ := plan.ParseSpec(spec)
	var members []plan.Member
	for rank, node := range nodeOf {
		members = append(members, plan.Member{Node: node, Place: host.Place{NUMA: rank % 2, L3: rank % 2}})
	}
	layout := plan.NewLayout(members, &config.Defaults().Values)
	size, _, _ := Extent(layout, 0)
	memory = make([]byte, size)
	for _, rank := range layout.Nodes[0].Ranks {
		nodes = append(nodes, NewNode(memory, layout, rank, nil, new(wait.Waiter), new(kernel.Meter)))
	}
	return nodes, memory
}

func TestEachPartOfASegmentHasOneOwnerAndItsOwnCacheLines(t *testing.T) {
	for _, spec := range []string{"1", "2", "7", "2x1", "8,3"} {
		nodes, memory := firstNode(spec)
		var parts []call.Extent
		for _, n := range nodes {
			_, start, length := Extent(n.layout, n.Ranks[n.me])
			for _, part := range slices.Concat(n.own[:]...) {
				offset := int(raw.Address(part) - raw.Address(memory))
				if offset+len(part) <= n.pages[0] { // it is everybody's
					continue
				}
				if offset < start || offset+len(part) > start+length || offset%lineBytes != 0 || slices.ContainsFunc(parts, call.ExtentOf(part).Overlaps) {
					t.Errorf("%s: rank %d has %d bytes at %d", spec, n.me, len(part), offset)
				}
				parts = append(parts, call.ExtentOf(part))
			}
		}
		for _, area := range slices.Concat(nodes[0].stages, nodes[0].groupSums, nodes[0].results) {
			if area != nil && !slices.Contains(parts, call.ExtentOf(area)) {
				t.Errorf("%s: nobody reserves a ring", spec)
			}
		}
	}
}

func TestARankPiggybacksOnlyOnPagesThatItHasReserved(t *testing.T) {
	for _, spec := range []string{"2", "3", "2,2"} {
		nodes, _ := firstNode(spec)
		for round := range uint64(4) {
			n := nodes[1]
			n.Begin(round, &plan.Round{Piggybacked: true, Payload: 1000}, nil, nil)
			payload := preparation{Node: n, turn: int(n.payloadTurn())}.payloadOf(n.me)
			if !slices.ContainsFunc(n.own[shortCalls], func(part []byte) bool { return &part[0] == &payload[0] }) {
				t.Errorf("%s: in round %d, the payload lies in another rank's pages", spec, round)
			}
		}
	}
}

func TestNoRankBeginsBeforeItsPeersHaveReservedTheirEnvelopes(t *testing.T) {
	nodes, _ := firstNode("3")
	gaveUp := errors.New("it would have to wait")
	for i, n := range append(nodes, nodes[0]) {
		n.waiter.Monitor = failedMonitor{gaveUp}
		if err := n.AwaitPeers(); (err != nil) != (i < 2) {
			t.Errorf("with %d of 3 ranks present, rank %d got %v", min(3, i+1), n.me, err)
		}
	}
}

type failedMonitor struct{ err error }

func (m failedMonitor) Check() error                       { return m.err }
func (m failedMonitor) Stalled(time.Duration, []int) error { return m.err }

func TestChunksHoldEveryElementOfUnevenBlocksOnce(t *testing.T) {
	nodes, _ := firstNode("3,2:cyclic")
	n := nodes[0]
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		r := plan.Round{Signature: call.Signature{Kind: call.Allgather, Type: kernel.Uint8}, Offsets: []int{0}, Local: kernel.New(kernel.Sum, kernel.Uint8, kernel.Uint8, 1)}
		for rank := range 5 {
			count := random.IntN(1<<random.IntN(10)) + rank/4
			r.Offsets, r.Count = append(r.Offsets, r.Offsets[rank]+count), max(r.Count, int64(count))
		}
		r.Piece = 1 + random.IntN(int(r.Count))
		seen := make([]byte, r.Elements(5))
		n.Begin(1, &r, seen, nil)
		n.restartPipeline()
		for k := range r.Chunks() {
			for at := 0; at < n.chunkLength(k); {
				run := n.runAt(k, at, n.chunkLength(k))
				for i := range n.dstOf(n.me, run) {
					n.dstOf(n.me, run)[i]++
				}
				at += run.length
			}
			if n.chunkLength(k) == 0 || n.chunkLength(k) > r.ChunkElements(5) {
				t.Fatalf("seed %d: chunk %d has %d elements, and its slot %d", seed, k, n.chunkLength(k), r.ChunkElements(5))
			}
		}
		if slices.Min(seen) != 1 || slices.Max(seen) != 1 {
			t.Fatalf("seed %d: the elements were reached so often: %v", seed, seen)
		}
	}
}

func TestNoPeerUsesABufferOnceItsRankHasFailed(t *testing.T) {
	nodes, _ := firstNode("2")
	failing, peer := nodes[0], nodes[1]
	failing.shared.located, failing.shared.dst, peer.shared.dsts = true, new(region), true
	entered, fenced := make(chan struct{}), make(chan error)
	go func() {
		<-entered
		fenced <- failing.fence(errors.New("cancelled"))
	}()
	passed := peer.access(summed, 0, func(*Node, int) {
		for close(entered); peer.header.failed.Load() == 0; {
		}
	})
	if err := <-fenced; err != nil || passed {
		t.Errorf("the fence gave %v, and the chunk that it interrupted counts: %v", err, passed)
	}
	peer.access(summed, 0, func(*Node, int) { t.Error("the peer used the buffer after the failure") })

	peer.flags[1].accessing.Store(1) // as if it had died there
	if err := failing.fence(fault.New(fault.Died, 1, "killed")); err != nil || failing.shared.dst.unshared.Load() {
		t.Errorf("a dead peer cost the shared memory: %v", err)
	}
}
