package gpucomm

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// Under GPUDirect RDMA the network device reads and writes a lane's slots on the GPU, and kernels do the lane's
// reducing. The host only orders the two, by NVIDIA's rules:
//
//   - The device gets at memory only once the kernels that use it have ended.
//   - A kernel that reads what the device wrote is queued after the write has completed and been flushed.

// smallChunk is reasoned, and not yet tuned on hardware. Up to it, a step costs more in latency than in bytes.
const smallChunk = 64 << 10

// directAlgorithm chooses among the algorithms that reduce one payload at a time.
func directAlgorithm(s call.Signature, nodes int) (algorithm *inter.Algorithm, why string) {
	switch isSmall := s.Bytes(nodes) <= smallChunk; {
	case s.Kind.Rooted() && isSmall:
		return inter.Binomial, "the chunk is small, and a tree takes log N steps"
	case s.Kind.Rooted():
		return inter.Chain, "chunks follow one another down the chain, and no node sends a byte twice"
	case s.Kind != call.ReduceScatter && (isSmall || nodes == 2):
		return inter.RecursiveDoubling, "the chunk is small or there are two nodes, so the fewest steps are fastest"
	}
	return inter.Ring, "a ring sends the fewest bytes"
}

// problemOf is one leader's view of a lane's call.
func problemOf(s call.Signature, me, nodes int) inter.Problem {
	p := inter.Problem{Kind: s.Kind, Nodes: nodes, Me: me, Root: int(s.Root), Count: s.Type.Count(s.Bytes(nodes))}
	for node := range nodes {
		start := p.Count / nodes * node
		if s.Kind.Blocks(nodes) == 1 { // a part that is aligned as the inbox is lets the kernel load whole words
			start = roundDown(p.Count*node/nodes, s.Type.Count(gpukernel.Word))
		}
		p.Starts = append(p.Starts, start)
	}
	p.Starts = append(p.Starts, max(1, p.Count))
	return p
}

// A directLane is a lane under GPUDirect RDMA.
type directLane struct {
	*inter.Lane
	waiter *wait.Waiter
	call   step.Call
	// linkErr ended the call in progress. Unlike other errors, it numbers the ranks as the lane does.
	linkErr error
}

// callingLane runs body, which is a whole collective, as one call of the lane. So its chunks need no signature exchanges of their own.
func (e *execution) callingLane(ctx context.Context, body func() error) error {
	if e.gpuDirect == nil || e.localIndexOf[e.rank]*e.piece >= int(e.Count) {
		return body()
	}
	var bodyErr error
	err := e.lane.Do(ctx, e.Kind, func() error {
		if err := step.Compare(e.lane.Steps(), e.Signature); err != nil {
			return err
		}
		if bodyErr = body(); bodyErr != nil {
			return cmp.Or(e.gpuDirect.linkErr, error(fault.New(fault.Aborted, e.lane.Rank(), "aborted: %v", bodyErr.Error())))
		}
		return nil
	})
	if bodyErr != nil && e.gpuDirect.linkErr == nil {
		return bodyErr
	}
	return fault.Renumber(err, e.lane.ranks)
}

// crossDirectly completes a slot's chunk among the domains, and leaves it ready for kernels. The slot's stream is idle.
func (c *Comm) crossDirectly(ctx context.Context, s call.Signature, at *slot) error {
	var gpuErr error
	c.gpuDirect.SetCombine(func(target, payload []byte) error {
		c.gpuDirect.waiter.Moved()
		c.gpuDirect.call.EndWait() // or the other ranks would not blame this one for a GPU that is stuck
		gpuErr = c.combine(ctx, s, addressOf(target), addressOf(payload), s.Type.Count(len(target)), at.stream)
		return gpuErr
	})
	nodes := c.lane.Size()
	algorithm, _ := directAlgorithm(s, nodes)
	defer c.gpuDirect.call.EndWait()
	c.gpuDirect.Start(algorithm, problemOf(s, c.lane.Rank(), nodes), at.wire[:s.Bytes(nodes)], &kernel.Reducer{InSize: s.Type.Size()})
	if err := c.gpuDirect.Finish(c.gpuDirect.waiter); err != nil {
		if gpuErr == nil {
			c.gpuDirect.linkErr = err
		}
		return err
	}
	return c.flush()
}

// combine reduces a payload that has arrived into its target, which the next step may send.
func (c *Comm) combine(ctx context.Context, s call.Signature, target, payload cuda.Ptr, count int, stream cuda.Stream) error {
	if err := c.flush(); err != nil {
		return err
	}
	fold := gpukernel.Fold{Op: s.Op, In: s.Type, Out: s.Type}
	if err := c.kernels.Combine(fold, []cuda.Ptr{target}, []cuda.Ptr{target, payload}, count, stream); err != nil {
		return err
	}
	return c.await(ctx, stream)
}

func (c *Comm) flush() error {
	if c.RDMA.Ordered {
		return nil
	}
	return c.driver.FlushRemoteWrites()
}
