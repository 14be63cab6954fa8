package plan

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
)

const (
	// OnWire is the Rank of an End that lies in the worker's wire.
	OnWire = -1
	// MaxEnds is the most sources, or destinations, of one Move.
	MaxEnds = 32
)

// A Move is the work of one kernel: a worker folds rows of elements from some ends into others.
type Move struct {
	Worker        int
	Dsts, Srcs    []End
	Rows, Columns int
}

// An End is rows in a rank's input or output, or on the wire. Its numbers count bytes.
type End struct {
	Rank          int
	Start, Stride int
	// Staged is where another rank's rows lie meanwhile: an input on the worker's GPU, and an output on that rank's.
	Staged int
}

// StagedStride is the bytes between the staged rows of any End.
func (w *Windows) StagedStride() int { return w.Piece * w.Type.Size() }

// Gather lists a window's moves from the inputs of a rank's node. It may leave out those in which the rank has no part.
func (w *Windows) Gather(rank, window int) []Move {
	switch {
	case window < 0 || window >= w.Len():
		return nil
	case w.Path == ThroughHost:
		return w.withHost(rank, window, true)
	case w.Path != OnNode:
		return w.withLanes(rank, window, true)
	case w.Kind.WithEqualCounts() == call.Alltoall:
		return w.betweenPairs(rank, window)
	}
	var moves []Move
	ranks, first := w.Layout.Order, window*w.Width
	for i, worker := range w.workers() {
		block, start, width := 0, first+i*w.Piece, w.Piece
		if w.Kind.Blocks(len(ranks)) > 1 {
			block, start, width, worker = i, first, w.Width, w.workerOf(i)
		}
		moves = append(moves, Move{worker, w.ends(ranks, false, block, start), w.ends(ranks, true, block, start), 1, Columns(start, width, int(w.Count))})
	}
	return w.stage(moves)
}

// workerOf is the rank that moves a block on one node. Only a sum needs the block staged before it moves.
func (w *Windows) workerOf(block int) int {
	if w.Kind.Senders() == call.Root {
		block = int(w.Root)
	}
	if w.InPlace {
		return w.FirstOnGPU[block]
	}
	return block
}

// Deliver lists a window's moves from the wire to the outputs of a rank's node.
func (w *Windows) Deliver(rank, window int) []Move {
	switch {
	case window < 0 || window >= w.Len() || w.Path == OnNode:
		return nil
	case w.Path == ThroughHost:
		return w.withHost(rank, window, false)
	}
	return w.withLanes(rank, window, false)
}

func (w *Windows) party(sends bool) call.Party {
	if sends {
		return w.Kind.Senders()
	}
	return w.Kind.Receivers()
}

// Uses reports whether the call reads a rank's input, or writes its output.
func (w *Windows) Uses(rank int, sends bool) bool {
	return w.Includes(w.party(sends), rank) && (sends || w.Kind != call.Bcast || rank != int(w.Root))
}

// ends lists the inputs, or the outputs, of those ranks that have a column of a block.
func (w *Windows) ends(ranks []int, sends bool, block, column int) (ends []End) {
	for _, rank := range ranks {
		switch start := column * w.Type.Size(); {
		case !w.Uses(rank, sends):
		case w.party(sends) != call.Owner:
			ends = append(ends, End{Rank: rank, Start: block*w.BlockBytes() + start, Stride: w.BlockBytes()})
		case rank == block:
			ends = append(ends, End{Rank: rank, Start: start})
		}
	}
	return ends
}

// withLanes lists the moves between a node's buffers and its lanes' chunks. A chunk has the blocks in order of node.
func (w *Windows) withLanes(rank, window int, sends bool) (moves []Move) {
	home, order := w.Layout.NodeOf[rank], w.Layout.Order
	node, from, to := &w.Layout.Nodes[home], 0, w.Kind.Blocks(len(order))
	if w.party(sends) == call.Owner {
		from, to = w.Layout.Starts[home], w.Layout.Starts[home+1]
	}
	for lane, leader := range node.Leaders {
		first := window*w.Width + lane*w.Piece
		start, _ := w.Chunk(window, lane)
		columns := Columns(first, w.Piece, int(w.Count))
		for row, rows := from, 0; row < to; row += rows {
			for rows = 1; row+rows < to && w.party(sends) != call.Owner && order[row+rows] == order[row]+rows; {
				rows++
			}
			wire := []End{{Rank: OnWire, Start: start + row*columns*w.Wire.Size(), Stride: columns * w.Wire.Size()}}
			moves = append(moves, between(node.Ranks[leader], wire, w.ends(node.Ranks, sends, order[row], first), sends, rows, columns))
		}
	}
	return w.stage(moves)
}

// between is the move from the ranks' buffers to the wire if they send, and otherwise back.
func between(worker int, wire, buffers []End, sends bool, rows, columns int) Move {
	if sends {
		return Move{worker, wire, buffers, rows, columns}
	}
	return Move{worker, buffers, wire, rows, columns}
}

// HostWire is where a window's input, or its output, starts on the wire of a call that goes through the host.
func (w *Windows) HostWire(sends bool) int {
	if sends || w.Kind == call.Bcast {
		return 0
	}
	return w.Room / 2
}

// withHost lists the moves between a rank's buffer and its wire, where the blocks lie as for a call on the host.
func (w *Windows) withHost(rank, window int, sends bool) (moves []Move) {
	if !w.Uses(rank, sends) {
		return nil
	}
	size, first := w.Type.Size(), window*w.Width
	add := func(b Block, wireStart, rows int) {
		columns := Columns(first, w.Width, b.Count)
		wire, own := End{Rank: OnWire, Start: wireStart, Stride: columns * size}, End{Rank: rank, Start: (b.Start + first) * size, Stride: w.BlockBytes()}
		moves = append(moves, between(rank, []End{wire}, []End{own}, sends, rows, columns))
	}
	if w.Sends == nil {
		add(Block{0, int(w.Count)}, w.HostWire(sends), w.party(!sends).Blocks(w.Layout.Size()))
	}
	for peer := range w.Sends {
		start, _ := w.HostBlock(window, peer, sends)
		add(w.block(peer, sends), start, 1)
	}
	return w.stage(moves)
}

// HostBlock says where a window's part of the block for a peer, or from it, lies on the wire. It counts bytes.
func (w *Windows) HostBlock(window, peer int, sends bool) (start, length int) {
	length = Columns(window*w.Width, w.Width, w.block(peer, sends).Count) * w.Type.Size()
	switch start = w.HostWire(sends); {
	case w.Sends != nil:
		start += peer * w.StagedStride()
	case w.party(!sends) == call.Owner:
		start += peer * length
	}
	return start, length
}

// block is what this rank sends to a peer, or receives from it, in an Alltoall.
func (w *Windows) block(peer int, sends bool) Block {
	switch {
	case w.Sends == nil:
		return Block{peer * int(w.Count), int(w.Count)}
	case sends:
		return w.Sends[peer]
	}
	return w.Receives[peer]
}

// betweenPairs lists a rank's moves of an Alltoall on one node. Each sender writes to its receiver's GPU.
// The rank knows only its own end of a move, and needs no more.
func (w *Windows) betweenPairs(rank, window int) (moves []Move) {
	size, first := w.Layout.Size(), window*w.Width
	add := func(from, to int, columns int) {
		src := End{Rank: from, Start: (w.block(to, true).Start + first) * w.Type.Size()}
		dst := End{Rank: to, Start: (w.block(from, false).Start + first) * w.Type.Size(), Staged: from * w.StagedStride()}
		moves = append(moves, Move{from, []End{dst}, []End{src}, 1, Columns(first, w.Width, columns)})
	}
	for distance := range size {
		peer := (rank + distance) % size
		if add(rank, peer, w.block(peer, true).Count); peer != rank {
			add(peer, rank, w.block(peer, false).Count)
		}
	}
	return slices.DeleteFunc(moves, Move.isEmpty)
}

func (m Move) isEmpty() bool { return m.Columns == 0 || len(m.Dsts) == 0 || len(m.Srcs) == 0 }

// stage drops the empty moves, and gives the others room for their ends that the worker does not hold.
func (w *Windows) stage(moves []Move) []Move {
	moves = slices.DeleteFunc(moves, Move.isEmpty)
	inputs, outputs := map[int]int{}, map[int]int{} // the bytes taken on each rank's GPU
	for _, m := range moves {
		for i := range m.Srcs {
			if src := &m.Srcs[i]; m.IsRemote(*src) {
				src.Staged, inputs[m.Worker] = inputs[m.Worker], inputs[m.Worker]+m.Rows*w.StagedStride()
			}
		}
		for i := range m.Dsts {
			if dst := &m.Dsts[i]; m.IsRemote(*dst) {
				dst.Staged, outputs[dst.Rank] = outputs[dst.Rank], outputs[dst.Rank]+m.Rows*w.StagedStride()
			}
		}
	}
	return moves
}

// IsRemote reports whether an end belongs to another rank than the worker.
func (m Move) IsRemote(e End) bool { return e.Rank != m.Worker && e.Rank != OnWire }
