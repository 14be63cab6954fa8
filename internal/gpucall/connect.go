package gpucall

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/trial"
)

// connect finds out how the ranks' GPUs can reach each other, and tells the planner. The ranks compare s.
func (c *Comm) connect(ctx context.Context, s call.Signature) error {
	return c.do(ctx, s.Kind, func() error {
		path, steps := c.core.Path(), c.core.Steps()
		steps.Sign(s)
		all, err := step.AllgatherJSON(steps, c.gpu.Identity())
		if err != nil {
			return err
		}
		gpus := &plan.GPUs{FirstOnGPU: make([]int, len(all))}
		for _, node := range path.Layout.Nodes {
			for _, rank := range node.Ranks {
				gpus.FirstOnGPU[rank] = node.Ranks[slices.IndexFunc(node.Ranks, func(other int) bool { return all[other].UUID == all[rank].UUID })]
			}
		}
		if err := c.tryIPC(ctx, gpus, all); err != nil {
			return err
		}
		if err := c.tryDirect(ctx, gpus); err != nil {
			return err
		}
		if path.Layout.Distributed() || gpus.WhyNoIPC != "" || path.Settings.UsesLinear() {
			if err := c.gpu.OpenWire(); err != nil {
				return err
			}
		}
		path.SetGPUs(gpus)
		c.isConnected = true
		return step.Barrier(steps) // so that the call fails on all ranks or none
	})
}

// do runs body as a call of the communicator, with the GPU's context current.
func (c *Comm) do(ctx context.Context, kind call.Kind, body func() error) error {
	return c.core.Do(ctx, kind, func() error { return c.gpu.Within(body) })
}

// runTrial has all ranks pass or fail together. It returns why they have failed, or else nothing.
func (c *Comm) runTrial(stages []trial.Stage, reason, warning func(trial.Objection) phrase.Phrase) (why string, err error) {
	path := c.core.Path()
	t := &trial.Trial{Ranks: path.AllRanks(), Stages: stages, Log: path.Log, Labels: path.Labels,
		Otherwise: func(all []trial.Objection) phrase.Phrase { return warning(all[0]) }}
	objections, _, err := t.Run(c.core.Steps())
	if len(objections) > 0 {
		why = path.Labels.Text(reason(objections[0]))
	}
	return why, err
}

// stageIf is a stage of which only some ranks have a part.
func stageIf(hasPart bool, do func(*trial.Attempt) error) trial.Stage {
	if !hasPart {
		do = func(*trial.Attempt) error { return nil }
	}
	return trial.Stage{Do: do}
}

// tryIPC has each node's ranks map each other's staging buffers. Only trying shows whether that works.
func (c *Comm) tryIPC(ctx context.Context, gpus *plan.GPUs, all []gpu.Identity) (err error) {
	path, steps := c.core.Path(), c.core.Steps()
	ranks := path.Layout.Nodes[path.Layout.NodeOf[path.Rank]].Ranks
	farthest := slices.MinFunc(ranks, func(a, b int) int { return cmp.Compare(c.gpu.WayTo(all[a]), c.gpu.WayTo(all[b])) })
	ways, err := step.Allgather(steps, c.gpu.WayTo(all[farthest]))
	if err != nil {
		return err
	}
	for _, node := range path.Layout.Nodes {
		gpus.MayRead = append(gpus.MayRead, !slices.ContainsFunc(node.Ranks, func(rank int) bool { return ways[rank] != gpu.AtFullSpeed }))
	}
	stages := []trial.Stage{{IsProbe: true, Do: func(*trial.Attempt) error { return errors.New(coll.WhyNoIPC(path.Layout, &path.Settings.Values)) }}}
	if coll.WhyNoIPC(path.Layout, &path.Settings.Values) == "" {
		mappers := sys.NoFD
		defer func() { mappers.Close() }()
		if err := step.Await(steps, func(w *step.Work) (err error) {
			if len(ranks) > 1 {
				var fds []sys.FD
				if _, fds, err = path.Group.ShareMemfd(w, ranks, "hiercoll-gpu", 0, 0); err == nil {
					mappers = fds[0]
				}
			}
			return err
		}); err != nil {
			return err
		}
		stages = c.ipcStages(ctx, all, farthest, gpus.MayRead[path.Layout.NodeOf[path.Rank]], &mappers)
	}
	gpus.WhyNoIPC, err = c.runTrial(stages, func(o trial.Objection) phrase.Phrase { return o.Why },
		func(o trial.Objection) phrase.Phrase {
			return phrase.Of("GPU memory is staged through the host: %v", o.Why)
		})
	if err != nil {
		return err
	} else if gpus.WhyNoIPC != "" {
		return c.gpu.GiveUpIPC(func() error { return step.Barrier(steps) })
	}
	c.gpu.UseIPC()
	return nil
}

// ipcStages may take over mappers: see gpu.Node.Export.
func (c *Comm) ipcStages(ctx context.Context, all []gpu.Identity, farthest int, reads bool, mappers *sys.FD) []trial.Stage {
	path := c.core.Path()
	ranks := path.Layout.Nodes[path.Layout.NodeOf[path.Rank]].Ranks
	export := func(a *trial.Attempt) (err error) {
		if c.gpu.WayTo(all[farthest]) == gpu.AcrossHostBridges {
			return phrase.Errorf("the GPUs of ranks %d and %d have no NVLink and lie behind different host bridges, where PCIe is slow "+
				"and may lose writes; give the ranks of each bridge their own %s", phrase.Rank(path.Rank), phrase.Rank(farthest), config.Node)
		}
		a.Note, err = c.gpu.Export(ranks, *mappers)
		*mappers = sys.NoFD
		return err
	}
	open := func(a *trial.Attempt) (err error) {
		handles := trial.Notes[cuda.Handle](a)
		for _, rank := range ranks {
			if err == nil && rank != path.Rank {
				err = c.gpu.Import(rank, all[rank], handles[rank])
			}
		}
		return err
	}
	hasPeers := len(ranks) > 1
	return []trial.Stage{
		stageIf(hasPeers, export), stageIf(hasPeers, open),
		stageIf(hasPeers, func(*trial.Attempt) error { return trial.Fatal(c.gpu.ShowPattern()) }),
		stageIf(hasPeers, func(*trial.Attempt) error { return trial.Fatal(c.gpu.MovePatterns(reads, c.awaitUnder(ctx))) }),
		stageIf(hasPeers, func(*trial.Attempt) error { return c.gpu.CheckPatterns(ranks, reads) }),
	}
}

// tryDirect puts all lanes under GPUDirect RDMA, if a pattern gets round each, or none.
func (c *Comm) tryDirect(ctx context.Context, gpus *plan.GPUs) (err error) {
	path := c.core.Path()
	if gpus.WhyNotDirect = coll.WhyNotDirect(path.Layout, &path.Settings.Values, gpus.WhyNoIPC); gpus.WhyNotDirect != "" {
		return nil
	}
	device := &transport.GPU{PCI: c.gpu.PCI, DMABuf: sys.NoFD}
	defer func() { device.DMABuf.Close() }() // the registration holds the memory
	leads := len(path.Engine.Channels()) > 0
	stages := []trial.Stage{
		stageIf(leads, func(*trial.Attempt) error { return cmp.Or(path.ProbeDirectLanes(device), c.gpu.CheckRDMA()) }),
		stageIf(leads, func(*trial.Attempt) (err error) { device.DMABuf, err = c.gpu.OpenDirectWire(); return err }),
		stageIf(leads, func(*trial.Attempt) (err error) {
			c.direct, err = path.OpenDirectLanes(c.gpu.DirectWire, device)
			return err
		}),
		stageIf(leads, func(*trial.Attempt) error { return c.sumPatterns(ctx) }),
	}
	stages[0].IsProbe = true
	reason := func(o trial.Objection) phrase.Phrase { return phrase.Of("on rank %d, %v", phrase.Rank(o.Rank), o.Why) }
	gpus.WhyNotDirect, err = c.runTrial(stages, reason, func(o trial.Objection) phrase.Phrase {
		return phrase.Of("GPU data crosses the host and there is no GPUDirect RDMA, because %v; %s=off skips the attempt", reason(o), config.GPUDirect)
	})
	if err != nil || gpus.WhyNotDirect == "" {
		return err
	}
	path.CloseDirectLanes()
	c.direct = nil
	return c.gpu.CloseDirectWire()
}

// sumPatterns takes a chunk round each of this rank's lanes, as an Allreduce does.
func (c *Comm) sumPatterns(ctx context.Context) error {
	path, steps := c.core.Path(), c.core.Steps()
	waiter := setup.Child{Path: path, Ranks: path.AllRanks()}.TrialWaiter(steps)
	defer waiter.Moved()
	nodes, me := len(path.Layout.Nodes), path.Layout.NodeOf[path.Rank]
	w := plan.Windows{Layout: path.Layout, Room: plan.GPURoom(path.Layout, &path.Settings.Values), Path: plan.GPUDirect}
	for i, channel := range path.Engine.Channels() {
		lane, part := c.direct[i], c.gpu.DirectWire[channel.Number*w.LaneBytes():][:w.LaneBytes()/2]
		objection, fatal := c.gpu.SumPattern(part, me, nodes, c.awaitUnder(ctx), func(add func(target, payload []byte) error) error {
			lane.SetInbox(c.gpu.DirectWire[w.Inbox(channel.Number):][:len(part)])
			lane.SetCombine(func(target, payload []byte) error {
				waiter.Moved()
				steps.EndWait() // or the other ranks would not blame this one for a GPU that is stuck
				return add(target, payload)
			})
			lane.Start(inter.Ring, inter.Problem{Kind: call.Allreduce, Nodes: nodes, Me: me, Count: len(part) / 4}, part, new(kernel.New(kernel.Sum, kernel.Int32, kernel.Int32, 1)))
			return lane.Finish(waiter)
		})
		if err := cmp.Or(trial.Fatal(fatal), objection); err != nil {
			return err
		}
	}
	return nil
}
