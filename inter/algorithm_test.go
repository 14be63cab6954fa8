package inter_test

import (
	"math"
	"math/bits"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
	"github.com/hiercoll/hiercoll/internal/wait"
)

func problemOf(k oracle.Case, node int, starts []int) inter.Problem {
	p := inter.Problem{Kind: k.Kind, Nodes: k.Size, Me: node, Root: int(k.Root), Count: int(k.Count) * k.Kind.Blocks(k.Size)}
	if k.Kind.Blocks(k.Size) > 1 {
		p.Starts = starts
	}
	return p
}

func upTo(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

// run carries an algorithm out on links that buffer nothing, checks the results,
// and returns the most bytes that a node sent.
func run(t *testing.T, a *inter.Algorithm, k oracle.Case) (mostSent int64) {
	t.Helper()
	var network transporttest.Network
	waiters := make([]wait.Waiter, k.Size)
	starts, reducer := upTo(k.Size+1), kernel.New(k.Op, k.Type, k.Type, 1)
	lanes, results := make([]*inter.Lane, k.Size), make([][]byte, k.Size)
	for node := range lanes {
		whole := make([]byte, k.Bytes(k.Size))
		own, input := whole[node*len(whole)/k.Size:][:len(whole)/k.Size], whole
		results[node] = whole
		switch k.Kind {
		case call.Allgather:
			input = own
		case call.ReduceScatter:
			results[node] = own
		}
		k.Filler(node)(input)
		waiters[node].Bell.Word = new(atomic.Uint32)
		lanes[node] = inter.NewLane(network.Transport(node), starts[:k.Size], new(kernel.Meter))
		lanes[node].Start(a, problemOf(k, node, starts), whole, &reducer)
	}
	for woken := true; woken; { // a lane is tried again only once the network has woken it
		woken = false
		for node, lane := range lanes {
			if w := &waiters[node]; w.Bell.Word.Load() == 0 {
				w.Bell.Word.Store(uint32(wait.Anyone))
				_, err := lane.Advance(w)
				w.Moved()
				if err != nil {
					t.Fatal(err)
				}
				woken = true
			}
		}
	}
	if slices.ContainsFunc(lanes, (*inter.Lane).Busy) {
		t.Fatalf("%s, %v on %d nodes: stuck", a.Name, k.Signature, k.Size)
	}
	for node, result := range results {
		if (k.Size < 100 || node%(k.Size/3) == 0) && k.Wrong(node, result) > 0 || node == 0 && network.Unread() > 0 {
			t.Fatalf("%s, %v on %d nodes: node %d is wrong, or a message is left", a.Name, k.Signature, k.Size, node)
		}
		mostSent = max(mostSent, network.Sent(node))
	}
	return mostSent
}

// rounds is the longest chain of messages, each of which needs the one before.
func rounds(a *inter.Algorithm, k oracle.Case) (longest int) {
	steps, clocks, sent := make([]inter.Steps, k.Size), make([]int, k.Size), make([]bool, k.Size)
	for node := range steps {
		steps[node] = a.Append(nil, problemOf(k, node, nil))
	}
	began := make([]int, k.Size) // each node's clock when its round began
	arrivals := map[[2]int][]int{}
	for moved := true; moved; {
		moved = false
		for node := range steps {
			for ; len(steps[node]) > 0; steps[node], sent[node], moved = steps[node][1:], false, true {
				step := steps[node][0]
				if !step.Along {
					began[node] = clocks[node]
				}
				end := began[node] + 1
				if link := [2]int{node, step.To}; step.Send.Len() > 0 && !sent[node] {
					arrivals[link], sent[node], moved = append(arrivals[link], end), true, true
				}
				if link := [2]int{step.From, node}; step.Recv.Len() > 0 {
					if len(arrivals[link]) == 0 {
						break
					}
					end, arrivals[link] = max(end, arrivals[link][0]), arrivals[link][1:]
					if len(arrivals[link]) == 0 {
						delete(arrivals, link)
					}
				} else if step.Send.Len() == 0 {
					continue
				}
				clocks[node], longest = max(clocks[node], end), max(longest, end)
			}
		}
	}
	return longest
}

func TestEveryAlgorithmOnAnyNumberOfNodes(t *testing.T) {
	for _, kind := range call.Kinds(call.Pipelined) {
		for _, a := range inter.Algorithms(kind) {
			for nodes := 2; nodes <= 19; nodes++ {
				for _, count := range []int{1, nodes - 1, nodes, 3*nodes + 1} {
					k := oracle.Case{Signature: call.Signature{Kind: kind, Type: kernel.Int32, Count: int64(count)}, Size: nodes}
					if kind.Rooted() {
						k.Root = int16(count * 7 % nodes)
					}
					run(t, a, k)
				}
			}
		}
	}
}

// checkCosts checks the costs that docs/algorithms.md states, where n is a power of two.
// linearSteps chooses the algorithms in which every node takes about n steps, or else the others.
func checkCosts(t *testing.T, n int, linearSteps bool) {
	log, share := bits.Len(uint(n-1)), float64(n-1)/float64(n)
	for _, want := range []struct {
		kind        call.Kind
		algorithm   *inter.Algorithm
		rounds      int
		buffers     float64 // the most that a node sends
		linearSteps bool    // every node takes about n steps
	}{
		{call.Allreduce, inter.Linear, 2 * (n - 1), float64(n - 1), false},
		{call.Allreduce, inter.ReduceBcast, 2 * log, float64(log), false},
		{call.Allreduce, inter.RecursiveDoubling, log, float64(log), false},
		{call.Allreduce, inter.Rabenseifner, 2 * log, 2 * share, false},
		{call.Allreduce, inter.Ring, 2 * (n - 1), 2 * share, true},
		{call.Allreduce, inter.Pairwise, 2, 2 * share, true},
		{call.Bcast, inter.Linear, n - 1, float64(n - 1), false},
		{call.Bcast, inter.Binomial, log, float64(log), false},
		{call.Bcast, inter.Chain, n - 1, 1, false},
		{call.Bcast, inter.ScatterAllgather, log + n - 1, 2 * share, true},
		{call.Reduce, inter.Binomial, log, 1, false},
		{call.Reduce, inter.Chain, n - 1, 1, false},
	} {
		if want.linearSteps != linearSteps {
			continue
		}
		k := oracle.Case{Signature: call.Signature{Kind: want.kind, Type: kernel.Int8, Count: int64(n)}, Size: n}
		buffers, took := float64(run(t, want.algorithm, k))/float64(n), rounds(want.algorithm, k)
		if took != want.rounds || math.Abs(buffers-want.buffers) > 1e-9 {
			t.Errorf("%v by %s on %d nodes: %d rounds and %v buffers, not %d and %v", want.kind, want.algorithm.Name, n, took, buffers, want.rounds, want.buffers)
		}
	}
}

func TestRoundsAndBytesGrowAsDocumented(t *testing.T) {
	for _, nodes := range []int{4, 32, 256} {
		checkCosts(t, nodes, false)
		checkCosts(t, nodes, true)
	}
}

// The settings accept the names that package call lists, so each must have its algorithm here.
func TestAlgorithmsAreThoseThatCallLists(t *testing.T) {
	for kind := range call.NumKinds {
		var names []string
		for _, a := range inter.Algorithms(kind) {
			names = append(names, a.Name)
		}
		// Multicast has no steps, and so is not this package's.
		if want := slices.DeleteFunc(slices.Clone(kind.Algorithms()), func(name string) bool { return name == "multicast" }); !slices.Equal(names, want) {
			t.Errorf("%v has the algorithms %q, but package call lists %q", kind, names, want)
		}
	}
}
