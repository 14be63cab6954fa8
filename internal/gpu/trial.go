package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A mapping that opens may still corrupt data in silence, as between PCIe peers with the IOMMU on. So
// a kernel moves a pattern through each. The staging buffer has these slots for that:
//
//	0             the rank's own pattern
//	1 + i         twice the pattern of rank i, as that rank has written it
//	1 + size + i  twice the pattern of rank i, as this rank has read it
const trialCount = 4096 // of int32

const adviceOnCorruption = "turn the IOMMU off or to passthrough, and check PCIe's ACS"

func trialPattern(index, count int, factor int32) []int32 {
	pattern := make([]int32, count)
	for i := range pattern {
		pattern[i] = factor * int32(uint32(1+index*count+i)*0x9e3779b1) // which sets high bits too
	}
	return pattern
}

// add queues a sum of two runs of int32.
func (n *Node) add(dst, a, b cuda.Ptr, count int) error {
	return n.kernels.Combine(gpukernel.Combination{Dsts: []gpukernel.Buffer{{Start: dst}}, Srcs: []gpukernel.Buffer{{Start: a}, {Start: b}},
		Rows: 1, Columns: count, Op: kernel.Sum, In: kernel.Int32, Out: kernel.Int32}, n.Gate.verdict.OnDevice, n.stream)
}

// ShowPattern and then MovePatterns and CheckPatterns test a node's mappings. All its ranks end each before any begins the next.
func (n *Node) ShowPattern() error {
	p := n.peers.Load()
	slots := make([]int32, (1+2*len(p.byRank))*trialCount)
	copy(slots, trialPattern(p.own.index, trialCount, 1))
	return n.Driver.Upload(p.own.staging, raw.Bytes(slots), n.stream)
}

// MovePatterns reads the others' only if calls will.
func (n *Node) MovePatterns(reads bool, await Await) (err error) {
	p := n.peers.Load()
	slot := func(of *peer, index int) cuda.Ptr { return of.staging.Plus(4 * trialCount * index) }
	for _, other := range p.byRank {
		if err = cmp.Or(err, n.add(slot(other, 1+p.own.index), slot(p.own, 0), slot(p.own, 0), trialCount)); reads {
			err = cmp.Or(err, n.add(slot(p.own, 1+len(p.byRank)+other.index), slot(other, 0), slot(other, 0), trialCount))
		}
	}
	return cmp.Or(err, await(n.isSetUp))
}

// CheckPatterns is given the node's ranks.
func (n *Node) CheckPatterns(ranks []int, reads bool) error {
	slots := make([]int32, 2*len(ranks)*trialCount)
	if err := n.Driver.Download(raw.Bytes(slots), n.peers.Load().own.staging.Plus(4*trialCount), n.stream); err != nil {
		return err
	}
	for i := range 2 * len(ranks) {
		if other := i % len(ranks); (reads || i == other) && !slices.Equal(slots[i*trialCount:][:trialCount], trialPattern(other, trialCount, 2)) {
			return phrase.Errorf("a pattern was changed between the GPUs of ranks %d and %d; %s", phrase.Rank(n.rank), phrase.Rank(ranks[other]), adviceOnCorruption)
		}
	}
	return nil
}

// CheckRDMA says why a network device cannot use this GPU's memory, if it cannot.
func (n *Node) CheckRDMA() error {
	switch {
	case !n.RDMA.Supported && !n.RDMA.DMABuf:
		return fmt.Errorf("the GPU (%s) does not offer it", n.Name)
	case !n.RDMA.Ordered && (!n.RDMA.CanFlush || n.HostWaits):
		return errors.New("the GPU's streams cannot flush the writes of a network device")
	}
	return nil
}

// OpenDirectWire makes the memory that a network device uses. It returns its dma-buf, if the driver gives one.
func (n *Node) OpenDirectWire() (dmaBuf sys.FD, err error) {
	bytes := wholeGranules(n.room / 2)
	base, err := n.allocPrivate(bytes)
	if err != nil {
		return sys.NoFD, err
	}
	n.DirectWire = raw.At(uintptr(base), bytes)
	if err = n.Driver.AllowRDMA(base); err == nil && n.RDMA.DMABuf {
		if fd, err := n.Driver.ExportDMABuf(base, bytes); err == nil { // otherwise nvidia-peermem may serve
			return sys.FD(fd), nil
		}
	}
	return sys.NoFD, err
}

// CloseDirectWire undoes OpenDirectWire, if that was called.
func (n *Node) CloseDirectWire() error {
	wire := n.DirectWire
	if n.DirectWire = nil; wire == nil {
		return nil
	}
	return n.release(addressOf(wire))
}

// SumPattern has cross sum a pattern of int32 among some leaders, of which this is the index-th, in a part of the direct wire.
// Cross is given the function that adds a payload to its target. A GPU that fails or is stuck gives a fatal error.
func (n *Node) SumPattern(part []byte, index, leaders int, await Await, cross func(add func(target, payload []byte) error) error) (objection, fatal error) {
	flush := func() error { // the wait itself is over at once
		if n.RDMA.Ordered {
			return nil
		}
		return n.Driver.WaitValue(n.stream, n.Gate.address(openedOffset), 0, true)
	}
	values := trialPattern(0, len(part)/4, int32(1+index))
	if err := n.Driver.Upload(addressOf(part), raw.Bytes(values), n.stream); err != nil {
		return nil, err
	}
	objection = cross(func(target, payload []byte) error {
		fatal = cmp.Or(flush(), n.add(addressOf(target), addressOf(target), addressOf(payload), len(target)/4), await(n.isSetUp))
		return fatal
	})
	if objection != nil {
		return objection, fatal
	}
	fatal = cmp.Or(flush(), n.Driver.Download(raw.Bytes(values), addressOf(part), n.stream))
	if !slices.Equal(values, trialPattern(0, len(values), int32(leaders*(leaders+1)/2))) {
		objection = errors.New("a pattern was changed between the GPU and the port; " + adviceOnCorruption)
	}
	return objection, fatal
}
