package setup

import (
	"fmt"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// SetGPUs lets the path carry calls on GPU memory. All ranks call it at one point.
func (p *Path) SetGPUs(gpus *plan.GPUs) {
	p.Engine.SetGPUs(gpus)
	p.gpus.Store(gpus)
}

// predictGPUs describes ranks that each have a GPU, with NVLink between those of a node.
func predictGPUs(members []plan.Member, settings *config.Values) *plan.GPUs {
	layout := plan.NewLayout(members, settings)
	gpus := &plan.GPUs{WhyNoIPC: coll.WhyNoIPC(layout, settings)}
	for rank := range members {
		gpus.FirstOnGPU, gpus.MayRead = append(gpus.FirstOnGPU, rank), append(gpus.MayRead, true)
	}
	if gpus.WhyNotDirect = coll.WhyNotDirect(layout, settings, gpus.WhyNoIPC); gpus.WhyNotDirect == "" && settings.GPUDirect != config.Force {
		gpus.WhyNotDirect = "no port is known to be near a GPU"
	}
	return gpus
}

// directChannels describes the lanes that this rank leads, for buffers in a GPU's memory.
// Turn spreads a node's ranks over the network devices near their GPUs.
func (p *Path) directChannels(memory []byte, gpu *transport.GPU) (channels []transport.Channel) {
	for _, lane := range p.Engine.Channels() {
		channels = append(channels, transport.Channel{Name: fmt.Sprint("gpu ", lane.Number), Ranks: lane.Ranks, Memory: memory,
			Turn: lane.Number, Alternative: p.network.alternative, GPU: gpu})
	}
	return channels
}

// ProbeDirectLanes returns an error if OpenDirectLanes cannot work on this rank, which leads some lane.
func (p *Path) ProbeDirectLanes(gpu *transport.GPU) error {
	return transport.ProbeGPU(p.Job.provider(p.Provider()), p.directChannels(nil, gpu)[0])
}

// OpenDirectLanes returns this rank's lanes for GPUDirect RDMA, which close with the path. It involves no other rank.
func (p *Path) OpenDirectLanes(memory []byte, gpu *transport.GPU) ([]*inter.Lane, error) {
	channels := p.directChannels(memory, gpu)
	transports, err := p.Job.provider(p.Provider()).Open(p.Group, channels, p.Log)
	for i, t := range transports {
		p.directLanes = append(p.directLanes, p.Engine.NewLane(t, channels[i].Ranks))
	}
	return p.directLanes, err
}

// CloseDirectLanes releases those lanes' hold on the GPU's memory. No call may be using them.
func (p *Path) CloseDirectLanes() {
	for _, lane := range p.directLanes {
		lane.Close()
	}
	p.directLanes = nil
}
