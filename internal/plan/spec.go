package plan

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
)

// ParseSpec reads a layout as users write it and returns each rank's node.
//
//	4           one node of four ranks
//	2x4         two nodes of four ranks
//	3,1,2       three nodes of unequal size
//	2x4:cyclic  ranks are assigned to the nodes round-robin
func ParseSpec(spec string) (nodeOf []int, err error) {
	bad := fmt.Errorf("%.64q is not a layout: write NODESxRANKS such as 2x4, or each node's ranks such as 3,1,2; "+
		"add :cyclic to assign ranks to the nodes round-robin", spec)
	text, cyclic := strings.CutSuffix(strings.ToLower(strings.Trim(spec, `"' `)), ":cyclic")
	var sizes []int
	total := 0
	for item := range strings.SplitSeq(strings.ReplaceAll(text, "×", "x"), ",") {
		nodesText, ranksText, repeated := strings.Cut(item, "x")
		if !repeated {
			nodesText, ranksText = "1", item
		}
		nodes, nodesErr := strconv.Atoi(strings.TrimSpace(nodesText))
		ranks, ranksErr := strconv.Atoi(strings.TrimSpace(ranksText))
		if nodesErr != nil || ranksErr != nil || nodes < 1 || ranks < 1 {
			return nil, bad
		}
		total += nodes * ranks
		if max(nodes, ranks, total) > config.MaxRanks {
			return nil, fmt.Errorf("layout %.64q has more than the limit of %d ranks", spec, config.MaxRanks)
		}
		sizes = append(sizes, slices.Repeat([]int{ranks}, nodes)...)
	}
	for len(nodeOf) < total {
		for node, left := range sizes {
			if cyclic {
				left = min(left, 1)
			}
			nodeOf = append(nodeOf, slices.Repeat([]int{node}, left)...)
			sizes[node] -= left
		}
	}
	return nodeOf, nil
}
