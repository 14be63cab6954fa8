package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// Allreduce combines all ranks' src, element by element, and leaves the result in
// every rank's dst. The two have the same length, and may be the same slice.
func Allreduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.collective(ctx, call.Allreduce, typeOf[T](), op, 0, raw.Bytes(dst), raw.Bytes(src))
}

// flow takes a message that is too large for the opening exchange through the
// three levels. It goes in chunks, so the levels overlap: while one chunk crosses
// the network, the next is reduced and the one before is copied out.
//
// The other collectives run this same loop. They differ only in who gives an
// element and who gets it.
func (e *engine) flow(l *levels, p *plan.Plan) error {
	for l.node.StartPipeline(); l.node.Busy(); {
		// 1. Inside the node, each rank sums its slice of a chunk.
		reduced := e.phases.Mark(trace.Reduce, l.node.Reduce())

		// 2. Between nodes, the leader of the chunk's lane completes it.
		crossed, err := e.cross(l, p)
		if err != nil {
			return err
		}

		// 3. Inside the node again, each rank copies the result out.
		fannedOut := e.phases.Mark(trace.FanOut, l.node.FanOut())

		if err := e.waiter.Turn(reduced || crossed || fannedOut); err != nil {
			return err
		}
	}
	return nil
}

// cross advances the lanes that this rank leads, and reports whether any moved.
func (e *engine) cross(l *levels, p *plan.Plan) (moved bool, err error) {
	for _, lane := range l.lanes {
		if !lane.Busy() {
			chunk, ready := l.node.Outbound(lane.index)
			if !ready {
				continue
			}
			lane.Start(p.Algorithm, l.problem(p, chunk), chunk, &p.Network)
		}
		advanced, err := lane.Advance(&e.waiter)
		if err != nil {
			return false, err
		}
		if !lane.Busy() {
			l.node.CompleteOutbound(lane.index)
		}
		moved = moved || advanced || !lane.Busy()
	}
	return e.phases.Mark(trace.Network, moved), nil
}
