package p2p

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// Check says what is wrong with the tag and the operations of a program's call, on size ranks.
func Check(size, tag int, ops []Op) error {
	switch {
	case tag < 0 || tag > math.MaxInt32:
		return fmt.Errorf("%d is not a tag: use 0 to %d", tag, math.MaxInt32)
	case len(ops) == 2 && call.ExtentOf(ops[0].Data).Overlaps(call.ExtentOf(ops[1].Data)):
		return call.ErrOverlap
	}
	for i := range ops {
		if op := &ops[i]; len(op.Others) > 0 {
			return checkTargets(size, append([]int{op.Peer}, op.Others...))
		} else if op.Sends || op.Peer != AnySource {
			if err := checkPeer(size, op.Peer); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkPeer(size, rank int) error {
	if rank < 0 || rank >= size {
		return fmt.Errorf("%d is not a rank of this communicator: use 0 to %d", rank, size-1)
	}
	return nil
}

func checkTargets(size int, ranks []int) error {
	if len(ranks) > MaxTargets {
		return fmt.Errorf("%d targets are more than the limit of %d: use Bcast, or several calls", len(ranks), MaxTargets)
	}
	slices.Sort(ranks)
	for i, rank := range ranks[1:] {
		if rank == ranks[i] {
			return phrase.Errorf("rank %d is among the targets twice: name each once", phrase.Rank(rank))
		}
	}
	return errors.Join(checkPeer(size, ranks[0]), checkPeer(size, ranks[len(ranks)-1]))
}
