package gpucomm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/transport"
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
	case settings.ForcesAlgorithm():
		return "a setting forces an algorithm of the host's"
	case len(slices.Compact(slices.Sorted(slices.Values(l.nodeOf)))) < len(l.domains):
		return "some node has no IPC, so its ranks meet in the host's memory"
	}
	return ""
}

// tryDirect puts all lanes under GPUDirect RDMA, or none. In that case it returns why.
func (c *Comm) tryDirect(ctx context.Context) (why string, err error) {
	if why := c.forbidsDirect(&c.world.Settings().Values); why != "" {
		return why, nil
	}
	level := zap.InfoLevel // the hardware cannot do it
	if why, err = c.firstReason(ctx, c.probeDirect()); err != nil {
		return "", err
	}
	if why == "" {
		level = zap.WarnLevel
		if why, err = c.openDirect(ctx); err != nil {
			return "", err
		}
	}
	if why != "" && c.rank == 0 {
		c.world.Log().Log(level, fmt.Sprintf("GPU data crosses the host and there is no GPUDirect RDMA, because %s; %s=off skips the attempt", why, config.GPUDirect))
	}
	return why, nil
}

// firstReason returns the text of the lowest rank that has one.
func (c *Comm) firstReason(ctx context.Context, own string) (string, error) {
	all, err := gather(ctx, call.New, c.world, own)
	return cmp.Or(all...), err
}

func (c *Comm) probeDirect() (whyNot string) {
	if c.lane.Comm == nil {
		return ""
	}
	err := c.lane.ProbeGPULane(&transport.GPU{PCI: c.PCI})
	switch {
	case err != nil:
	case !c.RDMA.Supported && !c.RDMA.DMABuf:
		err = fmt.Errorf("the GPU (%s) does not offer it", c.Name)
	case !c.RDMA.Ordered && !c.RDMA.CanFlush:
		err = errors.New("the GPU's driver cannot flush the writes of a network device")
	default:
		return ""
	}
	return fmt.Sprintf("on rank %d, %v", c.rank, err)
}

// openDirect makes the leaders' pipelines on their GPUs, and keeps them if a pattern gets round every lane.
func (c *Comm) openDirect(ctx context.Context) (why string, err error) {
	var memory []byte
	gpu := &transport.GPU{PCI: c.PCI, DMABuf: sys.NoFD}
	if c.lane.Comm != nil {
		if memory, err = c.allocForRDMA(gpu); err != nil {
			why = fmt.Sprintf("on rank %d, %v", c.rank, err)
		}
		defer gpu.DMABuf.Close() // the registration holds the memory
	}
	if why, err = c.firstReason(ctx, why); err == nil && why == "" {
		if why, err = c.checkDirect(ctx, memory, gpu); err == nil {
			why, err = c.firstReason(ctx, why)
		}
	}
	if err != nil || why == "" || memory == nil {
		return why, err
	}
	c.lane.CloseGPULane()
	c.gpuDirect, c.pipeline = nil, nil
	return why, c.owned.release(addressOf(memory))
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

// checkDirect returns why this rank's lane has failed, if it has.
func (c *Comm) checkDirect(ctx context.Context, memory []byte, gpu *transport.GPU) (why string, err error) {
	if c.lane.Comm == nil {
		return "", nil
	}
	if c.pipeline, err = c.pipelineIn(memory, addressOf(memory)); err != nil {
		return "", err
	}
	var own error
	objector, why, err := c.lane.OpenGPULane(ctx, memory, gpu, c.localIndexOf[c.rank], func(lane *comm.GPULane) error {
		lane.SetInbox(memory[depth*c.chunkBytes:])
		c.gpuDirect = &directLane{GPULane: lane}
		own = c.sumPattern(ctx, &c.pipeline[0])
		return own
	})
	// A GPU that is stuck or has faulted would fail the pinned path too, and the driver may wait for it for ever to free the slots.
	if err == nil && own != nil && c.isBusy(c.pipeline[0].stream) {
		return "", own
	}
	if why != "" {
		why = fmt.Sprintf("on rank %d, %s", c.lane.ranks[objector], why)
	}
	return why, fault.Renumber(err, c.lane.ranks)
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
