package verbs

import (
	"errors"
	"fmt"
	"testing"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// readyChunks are those of int32 that lie one after the other in some memory.
type readyChunks struct {
	inter.Problem
	memory []byte
}

func (readyChunks) IsReady(int) bool { return true }

func (c readyChunks) Chunk(i int) inter.Chunk {
	return inter.Chunk{Problem: c.Problem, Buffer: c.memory[4*c.Count*i:][:4*c.Count]}
}

// Ranks run far apart here, so grants and credits run out.
func TestARingOfSixteenLooksAhead(t *testing.T) {
	const nodes, chunks, chunkBytes = 16, 4, 512 << 10
	newFabric(t)
	leaders, sum := make([]int, nodes), kernel.New(kernel.Sum, kernel.Int32, kernel.Int32, 1)
	for i := range leaders {
		leaders[i] = i
	}
	transporttest.Each(t, transporttest.Start(t, nodes, on(Port{})), func(r *rank) (err error) {
		values := raw.As[int32](r.Memory[:chunks*chunkBytes])
		for i := range values {
			values[i] = int32(i)
		}
		lane := inter.NewLane(r.Transport, leaders, new(kernel.Meter))
		lane.LookAhead()
		source := readyChunks{inter.Problem{Kind: call.Allreduce, Nodes: nodes, Me: r.Index, Count: chunkBytes / 4}, r.Memory}
		lane.Begin(inter.Task{Algorithm: inter.Ring, Reducer: &sum, Source: source, Chunks: chunks, Batch: 1})
		err = r.Until(func(w *wait.Waiter) (moved, done bool, err error) {
			moved, err = lane.Advance(w)
			return moved, !lane.Busy(), err
		})
		if err := errors.Join(err, awaitPosts(r)); err != nil {
			return err
		}
		for i, got := range values {
			if got != int32(nodes*i) {
				return fmt.Errorf("element %d is %d", i, got)
			}
		}
		return nil
	})
}
