package gpucomm

import (
	"cmp"
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// depth is the number of a lane's chunks in flight: one leaves the GPU while one
// crosses the network and one comes back.
const depth = 3

// A pipeline is the memory through which a lane's chunks pass.
type pipeline [depth]slot

// A slot holds one chunk. Its stream orders all use of it:
//
//	inputs --kernel--> device --copy--> pinned ==network==> pinned --copy--> device --kernel--> outputs
//
// A transport that reads GPU memory, as GPUDirect RDMA does, would be handed
// device in cross, and save both copies.
type slot struct {
	stream cuda.Stream
	pinned []byte
	// device is pinned itself if no GPU has anything to sum. Copies then take the kernels' place.
	device cuda.Ptr
}

func addressOf(pinned []byte) cuda.Ptr { return cuda.Ptr(raw.Address(pinned)) }

func (c *Comm) newPipeline() (*pipeline, error) {
	pinned, err := c.driver.AllocPinned(depth * c.chunkBytes)
	if err != nil {
		return nil, err
	}
	device := addressOf(pinned)
	c.owned.add(device, func() error { return c.driver.FreePinned(pinned) })
	if !c.hostOnly() {
		if device, err = c.allocPrivate(len(pinned)); err != nil {
			return nil, err
		}
	}
	p := new(pipeline)
	for i := 0; err == nil && i < depth; i++ {
		p[i] = slot{pinned: pinned[i*c.chunkBytes:][:c.chunkBytes], device: device.Plus(i * c.chunkBytes)}
		p[i].stream, err = c.newStream()
	}
	return p, err
}

// A chunk is count elements of every block, from first on.
type chunk struct {
	*slot
	first, count int
	crossing     call.Signature
	// The parts of the slot that the lane's call writes and reads.
	arriving, leaving []byte
}

// leadLane takes this rank's chunks of the window to the other islands and back.
func (f *execution) leadLane(ctx context.Context) (err error) {
	first, stride := f.start+f.localIndexOf[f.rank]*f.piece, f.lanes*f.piece
	count := (f.end - first + stride - 1) / stride
	nth := func(n int) chunk { return f.chunk(&f.pipeline[n%depth], first+n*stride) }

	used := f.pipeline[:min(depth, count)]
	for n := 0; err == nil && n < len(used); n++ {
		if err = f.follow(used[n].stream, f.main); err == nil {
			err = f.send(nth(n))
		}
	}
	for n := 0; err == nil && n < count; n++ {
		if err = f.cross(ctx, nth(n)); err == nil {
			err = f.receive(nth(n))
		}
		if err == nil && n+depth < count {
			err = f.send(nth(n + depth))
		}
	}
	for _, s := range used {
		err = cmp.Or(err, f.follow(f.main, s.stream))
	}
	return err
}

func (f *execution) chunk(s *slot, first int) chunk {
	k := chunk{slot: s, first: first, count: min(f.piece, f.end-first)}
	k.crossing = f.laneCall(&f.plan, k.count)
	k.arriving, k.leaving = k.crossing.InPlace(f.lane.Rank(), s.pinned[:k.crossing.Bytes(f.lane.Size())])
	return k
}

// send queues the making of the island's part of a chunk, in pinned memory.
func (f *execution) send(k chunk) (err error) {
	for block := 0; err == nil && block < f.blocks; block++ {
		err = f.kernels.Combine(f.gather, f.inSlot(k, block), f.inputs(block, k.first), k.count, k.stream)
	}
	if err != nil || f.hostOnly() || !f.domainIsOf(f.Kind.Senders()) {
		return err
	}
	return f.driver.Copy(addressOf(k.leaving), k.onDevice(k.leaving), len(k.leaving), k.stream)
}

// cross completes a chunk among the islands.
func (f *execution) cross(ctx context.Context, k chunk) error {
	if err := f.await(ctx, k.stream); err != nil {
		return err
	}
	return f.lane.run(ctx, k.crossing.Args(k.arriving, k.leaving))
}

// receive queues the delivery of a complete chunk to the island's outputs.
func (f *execution) receive(k chunk) (err error) {
	if !f.hostOnly() && f.domainIsOf(f.Kind.Receivers()) {
		err = f.driver.Copy(k.onDevice(k.arriving), addressOf(k.arriving), len(k.arriving), k.stream)
	}
	for block := 0; err == nil && block < f.blocks; block++ {
		err = f.kernels.Combine(f.deliver, f.outputs(block, k.first), f.inSlot(k, block), k.count, k.stream)
	}
	return err
}

func (f *execution) domainIsOf(party call.Party) bool {
	return party != call.Root || slices.Contains(f.domains[f.domainOf[f.rank]], int(f.Root))
}

func (f *execution) inSlot(k chunk, block int) []cuda.Ptr {
	return []cuda.Ptr{k.device.Plus(f.wireBlock(&f.plan, block) * k.count * k.crossing.Type.Size())}
}

// onDevice is the address on the GPU of a part of the pinned memory.
func (s *slot) onDevice(part []byte) cuda.Ptr {
	return s.device + addressOf(part) - addressOf(s.pinned)
}
