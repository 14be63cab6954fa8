package plan

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

const (
	// Word is the size of a kernel's wide loads. Each piece of a block is whole words.
	Word = 16
	// gpuRoom takes a bucket of DistributedDataParallel in one window.
	gpuRoom = 32 << 20
	// minSlots is how many of its largest chunks a lane has room for.
	minSlots = 4
	// A share under minShare costs more to launch than to sum.
	minShare = 128 << 10
)

// GPUs are what all ranks know of each other's GPUs.
type GPUs struct {
	// WhyNoIPC is empty if the ranks of every node map each other's memory, and WhyNotDirect if the lanes use GPUDirect RDMA.
	WhyNoIPC, WhyNotDirect string
	// FirstOnGPU has, for each rank, the first rank that uses the same GPU.
	FirstOnGPU []int
	// MayRead says, for each node, that its GPUs can read each other at full speed. Over PCIe they only write.
	MayRead []bool
}

// GPURoom is the size of each of a rank's three working areas: staged inputs, staged outputs, and the wire.
func GPURoom(l *Layout, settings *config.Values) int {
	room := gpuRoom
	if settings.Chunk != config.Auto {
		room = min(room, 64*settings.Chunk)
	}
	return roundUp(max(room, 2*Word*l.Size()*l.Lanes*max(minSlots, l.MostLocal)), 64*Word)
}

// A Path is the way that the data of a call on GPU memory takes.
type Path uint8

// The paths.
const (
	OnNode      Path = iota // from GPU to GPU
	ViaLanes                // each node's sum crosses the network from pinned memory
	GPUDirect               // it does so from the GPUs
	ThroughHost             // each rank copies its data to pinned memory, and the host does the rest
)

// Windows say how a call on GPU memory is cut up. A window is the same columns of every block, and takes these steps:
//
//	stage    ranks write their inputs to the GPUs of the workers
//	gather   workers fold the inputs: into the outputs on one node, and otherwise onto the wire
//	cross    the host completes what is on the wire
//	deliver  workers write that to the outputs
//	unstage  ranks copy their outputs to the caller's buffers
//
// A call takes turns of two gates, at which the node's streams wait for each other. Turn t stages window t before
// its first gate, delivers window t-Lag and gathers window t between the two, and unstages window t-Lag after them.
type Windows struct {
	call.Signature
	*GPUs
	Layout *Layout
	Room   int
	Path   Path
	// Wire is the type in which elements cross.
	Wire kernel.Type
	// Width is the columns of a window, and Piece those of a worker's share or a lane's chunk.
	Width, Piece int
	// Lag is how many windows may be crossing.
	Lag int
	// InPlace says that the workers use the callers' buffers, so that nothing is staged.
	InPlace bool
	// Sends and Receives, if the counts vary, are this rank's blocks. Count is then the longest of those.
	Sends, Receives []Block
	// Sums, under GPUDirect, lists what a rank's kernels add while a window crosses.
	Sums func(rank, window int) []Move
}

// A Block is some elements of a buffer.
type Block struct{ Start, Count int }

// Places say where a rank's buffers lie, in terms that the others of its node know.
type Places struct{ Dst, Src Place }

// A Place is an offset into a registered allocation. Those count from 1, and the zero Place is out of the others' reach.
type Place struct{ Registration, Offset uint64 }

// Len is the number of windows.
func (w *Windows) Len() int { return divideUp(int(w.Count), w.Width) }

// Turns is the number of turns. An empty call has one too, so that its stream waits until the ranks have compared it.
func (w *Windows) Turns() int { return max(1, w.Len()+min(w.Lag, w.Len())) }

// Columns is how many of count columns a range has that starts at first and is width long at most.
func Columns(first, width, count int) int { return max(0, min(width, count-first)) }

// CutOnNode chooses the windows of a call on one node.
func (w *Windows) CutOnNode() {
	size := w.Layout.Size()
	most := w.words(w.Room / size)
	if w.Piece, w.Width = most, most; w.InPlace {
		most, w.Width = int(w.Count), max(1, int(w.Count))
	}
	if w.Kind.Blocks(size) == 1 { // ranks that share a GPU take turns on it, so one of them does better alone
		gpus := len(slices.Compact(slices.Sorted(slices.Values(w.FirstOnGPU))))
		w.Piece = max(1, min(most, w.words(max(minShare, roundUp(divideUp(w.BlockBytes(), gpus), Word)))))
		w.Width = size * w.Piece
	}
}

// CutThroughHost chooses windows that fit the wire twice, as input and as output.
func (w *Windows) CutThroughHost() {
	w.Path, w.Piece, w.Lag = ThroughHost, w.words(w.Room/2/w.Kind.Blocks(w.Layout.Size())), 1
	w.Width = w.Piece
}

// CutForLanes chooses windows of one chunk for each lane. A chunk has so many bytes on the wire, if there is room.
func (w *Windows) CutForLanes(chunk int) {
	parts := minSlots * w.Layout.Lanes
	for _, node := range w.Layout.Nodes {
		led := map[int]int{}
		for _, leader := range node.Leaders {
			led[leader]++
			parts = max(parts, led[leader]*len(node.Ranks)) // it is staged one of each for every chunk
		}
	}
	elements := min(chunk, w.Room/parts) / w.Kind.Blocks(w.Layout.Size()) / w.Wire.Size()
	w.Piece = w.words(elements * w.Type.Size())
	w.Width = w.Piece * w.Layout.Lanes
}

// words is the elements in the whole words of so many bytes, or in one word.
func (w *Windows) words(bytes int) int { return w.Type.Count(max(Word, bytes-bytes%Word)) }

// MayBeInPlace reports whether a node needs no staging, if all its ranks' buffers are registered.
func (w *Windows) MayBeInPlace(node int) bool {
	return w.MayRead[node] && w.Path != ThroughHost && w.Count > 0 && w.Kind.WithEqualCounts() != call.Alltoall
}

// WorkInPlace changes the windows to use the callers' buffers. Between nodes they stay as they are, and so do the bits.
func (w *Windows) WorkInPlace() {
	if w.InPlace = true; w.Path == OnNode {
		w.CutOnNode()
	}
}

// LaneBytes is each lane's part of the wire. Under GPUDirect the wire is half as long, and holds a chunk and an inbox for each.
func (w *Windows) LaneBytes() int {
	if w.Path == GPUDirect {
		return w.Room / 2 / w.Layout.Lanes &^ (2*Word - 1)
	}
	return w.Room / w.Layout.Lanes &^ (Word - 1)
}

// Slots is how many chunks a lane has room for.
func (w *Windows) Slots() int { return w.LaneBytes() / w.slotBytes() }

func (w *Windows) slotBytes() int { return w.Piece * w.Kind.Blocks(w.Layout.Size()) * w.Wire.Size() }

// Chunk says where a lane's chunk of a window lies on the wire, in bytes.
func (w *Windows) Chunk(window, lane int) (start, length int) {
	columns := Columns(window*w.Width+lane*w.Piece, w.Piece, int(w.Count))
	return lane*w.LaneBytes() + window%w.Lag*w.slotBytes(), w.slotBytes() / w.Piece * columns
}

// Inbox is where a lane receives what it has to add, under GPUDirect.
func (w *Windows) Inbox(lane int) int { return lane*w.LaneBytes() + w.LaneBytes()/2 }

// workers lists the ranks of the one node, beginning with one for each GPU.
func (w *Windows) workers() []int {
	isLater := func(rank int) int { return min(1, rank-w.FirstOnGPU[rank]) }
	return slices.SortedStableFunc(slices.Values(w.Layout.Order), func(a, b int) int { return cmp.Compare(isLater(a), isLater(b)) })
}

func divideUp(a, b int) int       { return (a + b - 1) / b }
func roundUp(n, multiple int) int { return divideUp(n, multiple) * multiple }
