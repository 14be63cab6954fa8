package plan

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/kernel"
)

// In reproducible mode every element is summed by one tree over the ranks (see
// kernel.NewTree). The layout's nodes are then the largest subtrees that lie on
// one real node. Each sums its own, and the owner of a part finishes the tree.

// subtrees returns, for each rank, the first rank of its subtree.
func subtrees(members []Member) []int {
	first := make([]int, len(members))
	var divide func(from, to int)
	divide = func(from, to int) {
		if slices.ContainsFunc(members[from:to], func(m Member) bool { return m.Node != members[from].Node }) {
			divide(from, kernel.Split(from, to))
			divide(kernel.Split(from, to), to)
			return
		}
		for rank := from; rank < to; rank++ {
			first[rank] = from
		}
	}
	divide(0, len(members))
	return first
}
