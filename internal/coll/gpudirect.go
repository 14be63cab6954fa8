package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// Under GPUDirect RDMA the wire lies on the GPU, and kernels do the lanes' sums. An algorithm's steps are known
// beforehand, so each of those kernels is queued behind a gate, which the proxy opens once its payload has arrived.

// WhyNotDirect says why the ranks must not try GPUDirect RDMA, if they must not.
func WhyNotDirect(l *plan.Layout, settings *config.Values, whyNoIPC string) string {
	switch {
	case !l.Distributed():
		return "there is one node"
	case settings.GPUDirect == "off":
		return config.GPUDirect + " is off"
	case settings.Net == "tcp" || settings.Encrypt == config.On:
		return "a setting has the nodes talk over TCP"
	case settings.Compress != config.Off:
		return config.Compress + " is on, and only the host compresses"
	case settings.ForcesAlgorithm():
		return "a setting forces an algorithm of the host's"
	case whyNoIPC != "" || !settings.SHM:
		return "the ranks meet in the host's memory"
	}
	return ""
}

// sumOneAtATime replaces pairwise, which needs the payloads of all nodes at once.
func (r *round) sumOneAtATime() {
	switch {
	case r.algorithm != inter.Pairwise:
	case r.order != nil:
		r.algorithm, r.order, r.why = r.order, nil, "kernels add one payload at a time"
	default:
		r.algorithm, r.why = inter.Ring, whyRing
	}
}

// chunkProblem is what the nodes have to do with a lane's chunk of a window.
func chunkProblem(w *plan.Windows, rank, window, lane int) inter.Problem {
	_, length := w.Chunk(window, lane)
	p := inter.Problem{Kind: w.Kind, Nodes: len(w.Layout.Nodes), Me: w.Layout.NodeOf[rank], Root: w.Layout.NodeOf[w.Root], Count: w.Wire.Count(length)}
	if w.Kind.Blocks(w.Layout.Size()) > 1 {
		p.Starts = w.Layout.Starts
	} else if w.Path == plan.GPUDirect && length > 0 { // a part that is aligned as the inbox is lets a kernel load whole words
		for node := range p.Nodes {
			p.Starts = append(p.Starts, w.Wire.Count(length*node/p.Nodes&^(plan.Word-1)))
		}
		p.Starts = append(p.Starts, p.Count)
	}
	return p
}

// directSums is plan.Windows.Sums.
func (r *round) directSums(w *plan.Windows, rank, window int) (sums []plan.Move) {
	node := &w.Layout.Nodes[w.Layout.NodeOf[rank]]
	for lane, leader := range node.Leaders {
		start, length := w.Chunk(window, lane)
		if node.Ranks[leader] != rank || length == 0 {
			continue
		}
		for _, step := range r.algorithm.Append(nil, chunkProblem(w, rank, window, lane)) {
			if target := (plan.End{Rank: plan.OnWire, Start: start + step.Recv.Lo*w.Wire.Size()}); step.Use == inter.Combine && step.Recv.Len() > 0 {
				payload := plan.End{Rank: plan.OnWire, Start: w.Inbox(lane)}
				sums = append(sums, plan.Move{Worker: rank, Dsts: []plan.End{target}, Srcs: []plan.End{target, payload}, Rows: 1, Columns: step.Recv.Len()})
			}
		}
	}
	return sums
}

// crossDirectly takes a window's chunks through this rank's lanes, one after another.
func (x *proxy) crossDirectly(window int) error {
	for i, led := range x.levels.lanes {
		start, length := x.Chunk(window, led.index)
		if length == 0 {
			continue
		}
		lane := x.call.DirectLanes[i]
		lane.SetInbox(x.call.DirectWire[x.Inbox(led.index):][:x.LaneBytes()/2])
		lane.SetCombine(func(_, _ []byte) error {
			x.call.Gate.Open()
			return x.await(x.hasSignalled)
		})
		lane.Start(x.round.algorithm, chunkProblem(x.Windows, x.rank, window, led.index), x.call.DirectWire[start:][:length], &x.round.Network)
		if err := lane.Finish(x.waiter); err != nil {
			return err
		}
	}
	return nil
}
