package gpucomm

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/trial"
)

// forbidsDirect says why a layout must not try GPUDirect RDMA, if it must not.
func (l *layout) forbidsDirect(settings *config.Values) string {
	switch {
	case settings.GPUDirect == "off":
		return config.GPUDirect + " is off"
	case settings.Net == "tcp" || settings.Encrypt == config.On:
		return "a setting has the nodes talk over TCP"
	case settings.Reproducible:
		return config.Reproducible + " is on, and only the host sums in its order"
	case settings.Compress != config.Off:
		return config.Compress + " is on, and only the host compresses"
	case settings.ForcesAlgorithm():
		return "a setting forces an algorithm of the host's"
	case len(slices.Compact(slices.Sorted(slices.Values(l.nodeOf)))) < len(l.domains):
		return "some node has no IPC, so its ranks meet in the host's memory"
	}
	return ""
}

// tryDirect puts all lanes under GPUDirect RDMA, if a pattern gets round each, or none. In that case it returns why.
func (c *Comm) tryDirect(ctx context.Context) (why string, err error) {
	if why := c.forbidsDirect(&c.world.Path().Settings.Values); why != "" {
		return why, nil
	}
	var memory []byte
	gpu := &transport.GPU{PCI: c.PCI, DMABuf: sys.NoFD}
	defer func() { gpu.DMABuf.Close() }() // the registration holds the memory
	onLeaders := func(do func() error) trial.Stage {
		return trial.Stage{Do: func(*trial.Attempt) error {
			if c.lane.Comm == nil {
				return nil
			}
			return do()
		}}
	}
	reason := func(o trial.Objection) phrase.Phrase { return phrase.Of("on rank %d, %v", phrase.Rank(o.Rank), o.Why) }
	t := &trial.Trial{
		Ranks: c.world.Path().AllRanks(),
		Stages: []trial.Stage{
			onLeaders(func() error { return c.probeDirect(gpu) }),
			onLeaders(func() (err error) { memory, err = c.allocForRDMA(gpu); return err }),
			onLeaders(func() error { return c.openDirect(memory, gpu) }),
			onLeaders(func() error { return c.checkDirect(ctx) }),
		},
		Otherwise: func(all []trial.Objection) phrase.Phrase {
			return phrase.Of("GPU data crosses the host and there is no GPUDirect RDMA, because %v; %s=off skips the attempt", reason(all[0]), config.GPUDirect)
		},
	}
	t.Stages[0].IsProbe = true
	failed, err := c.runTrial(ctx, t)
	if err != nil || failed == nil {
		return "", err
	}
	if memory != nil {
		c.lane.Path().CloseGPULane()
		c.gpuDirect, c.pipeline, err = nil, nil, c.owned.release(addressOf(memory))
	}
	return t.Labels.Text(reason(*failed)), err
}

func (c *Comm) probeDirect(gpu *transport.GPU) error {
	switch err := c.lane.Path().ProbeGPULane(gpu); {
	case err != nil:
		return err
	case !c.RDMA.Supported && !c.RDMA.DMABuf:
		return fmt.Errorf("the GPU (%s) does not offer it", c.Name)
	case !c.RDMA.Ordered && !c.RDMA.CanFlush:
		return errors.New("the GPU's driver cannot flush the writes of a network device")
	}
	return nil
}

// openDirect makes a leader's pipeline on its GPU.
func (c *Comm) openDirect(memory []byte, gpu *transport.GPU) (err error) {
	if c.pipeline, err = c.pipelineIn(memory, addressOf(memory)); err != nil {
		return trial.Fatal(err)
	}
	lane, err := c.lane.Path().OpenGPULane(memory, gpu, c.localIndexOf[c.rank])
	if err == nil {
		lane.SetInbox(memory[depth*c.chunkBytes:])
		c.gpuDirect = &directLane{Lane: lane, waiter: c.lane.Path().Waiter, call: c.lane.Steps()}
	}
	return err
}

// checkDirect sums a pattern round the lane. It waits in the world's call, and not in one of the lane's.
func (c *Comm) checkDirect(ctx context.Context) error {
	afterTrial, steps := *c.gpuDirect, c.world.Steps()
	c.gpuDirect.waiter, c.gpuDirect.call = setup.Child{Path: c.lane.Path(), Ranks: c.lane.ranks}.TrialWaiter(steps), steps
	err := c.sumPattern(ctx, &c.pipeline[0])
	c.gpuDirect.waiter.Moved()
	*c.gpuDirect = afterTrial
	// A GPU that is stuck or has faulted would fail the pinned path too, and the driver may wait for it for ever to free the slots.
	if err != nil && c.isBusy(c.pipeline[0].stream) {
		return trial.Fatal(err)
	}
	return err
}

// allocForRDMA returns a lane's slots, with its inbox behind them. It fills in the GPU's dma-buf, if the driver gives one.
func (c *Comm) allocForRDMA(gpu *transport.GPU) ([]byte, error) {
	bytes := roundUp((depth+1)*c.chunkBytes, granule)
	base, err := c.allocPrivate(bytes)
	if err != nil {
		return nil, err
	}
	if err = c.driver.AllowRDMA(base); err == nil && c.RDMA.DMABuf {
		if fd, err := c.driver.ExportDMABuf(base, bytes); err == nil { // otherwise nvidia-peermem may serve
			gpu.DMABuf = sys.FD(fd)
		}
	}
	return raw.At(uintptr(base), bytes), err
}

// sumPattern takes a whole chunk round the lane, as an Allreduce does.
func (c *Comm) sumPattern(ctx context.Context, at *slot) error {
	s := call.Signature{Kind: call.Allreduce, Type: kernel.Int32, Op: kernel.Sum, Count: int64(kernel.Int32.Count(c.chunkBytes))}
	leaders := int32(c.lane.Size())
	values := trialPattern(0, int(s.Count), 1+int32(c.lane.Rank()))
	err := c.driver.Upload(at.device, raw.Bytes(values), at.stream)
	if err == nil {
		err = c.crossDirectly(ctx, s, at)
	}
	if err == nil {
		err = c.driver.Download(raw.Bytes(values), at.device, at.stream)
	}
	if err == nil && !slices.Equal(values, trialPattern(0, len(values), leaders*(leaders+1)/2)) {
		return errors.New("a pattern was changed between the GPU and the port; turn the IOMMU off or to passthrough, and check PCIe's ACS")
	}
	return err
}
