package gpucomm

import (
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
)

// countLocal fills in the cost of a call within one IPC domain.
func (l *layout) countLocal(e *hier.Explanation, p *plan, mapped bool) {
	total, window := int(p.Count), p.window
	if mapped {
		window = max(1, total)
	}
	for rank := 0; p.Kind.Reduces() && rank < l.size(); rank++ {
		share := func(elements int) int {
			_, from, to := p.share(rank, l.size(), 0, elements)
			return to - from
		}
		e.Ranks[rank].Operations = int64(l.size()-1) * int64(total/window*share(window)+share(total%window))
	}
}

// countChunks adds the cost of the chunks of so many elements, of which each lane takes some.
func (l *layout) countChunks(e *hier.Explanation, p *plan, elements int, opts []hier.Option, chunks func(lane int) int) error {
	// hier.Predict numbers ranks node by node.
	var order []int
	var counts []string
	for _, node := range e.Nodes {
		counts = append(counts, strconv.Itoa(len(node.Groups)))
		for _, group := range node.Groups {
			order = append(order, l.domainOf[group[0]])
		}
	}
	crossing := callOf(l.laneCall(p, elements))
	crossing.Root = slices.Index(order, crossing.Root)
	onLane, err := hier.Predict(strings.Join(counts, ","), crossing, opts...)
	if err != nil {
		return err
	}
	e.Algorithm, e.Transport = onLane.Algorithm, onLane.Transport
	for i, cost := range onLane.Ranks {
		domain := l.domains[order[i]]
		cost.Operations += int64(oneIf(p.Kind.Reduces()) * (len(domain) - 1) * p.blocks * elements)
		for lane, rank := range domain[:l.lanes] {
			times, total := int64(chunks(lane)*oneIf(elements > 0)), &e.Ranks[rank]
			total.BytesSent += times * cost.BytesSent
			total.Messages += times * cost.Messages
			total.Operations += times * cost.Operations
		}
	}
	return nil
}
