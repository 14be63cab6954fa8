package setup

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// gpuChannel describes the GPU lane, which spans all ranks. Turn spreads a node's ranks over the network devices near their GPUs.
func (p *Path) gpuChannel(memory []byte, gpu *transport.GPU, turn int) transport.Channel {
	return transport.Channel{Name: "gpu", Ranks: p.AllRanks(), Memory: memory, Turn: turn, Alternative: p.network.alternative, GPU: gpu}
}

// ProbeGPULane returns an error if OpenGPULane cannot work on this rank.
func (p *Path) ProbeGPULane(gpu *transport.GPU) error {
	return transport.ProbeGPU(p.Job.provider(p.Provider()), p.gpuChannel(nil, gpu, 0))
}

// OpenGPULane returns the path's one lane for buffers in a GPU's memory, which closes with the path. It involves no other rank.
func (p *Path) OpenGPULane(memory []byte, gpu *transport.GPU, turn int) (*inter.Lane, error) {
	transports, err := p.Job.provider(p.Provider()).Open(p.Group, []transport.Channel{p.gpuChannel(memory, gpu, turn)}, p.Log)
	if err != nil {
		return nil, err
	}
	lane := p.Engine.NewLane(transports[0], p.AllRanks())
	p.gpuLane.Store(lane)
	return lane, nil
}

// CloseGPULane closes the GPU lane, which releases its hold on the GPU's memory. Call it between calls.
func (p *Path) CloseGPULane() {
	if lane := p.gpuLane.Swap(nil); lane != nil {
		lane.Close()
	}
}
