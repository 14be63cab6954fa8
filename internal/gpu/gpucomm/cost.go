package gpucomm

import (
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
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
func (l *layout) countChunks(e *hier.Explanation, p *plan, elements int, opts []hier.Option, chunks func(lane int) int) (err error) {
	var costs []hier.Cost
	if crossing := l.laneCall(p, elements); l.isDirect() {
		costs = l.predictDirect(e, crossing)
	} else if costs, err = l.predictOnHost(e, crossing, opts); err != nil {
		return err
	}
	for i, domain := range l.domains {
		costs[i].Operations += int64(oneIf(p.Kind.Reduces()) * (len(domain) - 1) * p.blocks * elements)
	}
	l.addToLeaders(e, costs, func(lane int) int { return chunks(lane) * oneIf(elements > 0) })
	return nil
}

// countLaneCalls adds the one signature exchange of each lane that has a chunk, under GPUDirect RDMA.
func (l *layout) countLaneCalls(e *hier.Explanation, p *plan, opts []hier.Option) error {
	costs, err := l.predictOnHost(e, call.Signature{Kind: call.Barrier, Type: p.Type}, opts)
	if err == nil {
		l.addToLeaders(e, costs, func(lane int) int { return oneIf(lane*p.piece < int(p.Count)) })
	}
	return err
}

func (l *layout) addToLeaders(e *hier.Explanation, byDomain []hier.Cost, times func(lane int) int) {
	for i, cost := range byDomain {
		for lane, rank := range l.domains[i][:l.lanes] {
			times, total := int64(times(lane)), &e.Ranks[rank]
			total.BytesSent += times * cost.BytesSent
			total.Messages += times * cost.Messages
			total.Operations += times * cost.Operations
		}
	}
}

// predictOnHost names the algorithm of a lane's call, and returns its cost in each domain.
func (l *layout) predictOnHost(e *hier.Explanation, s call.Signature, opts []hier.Option) ([]hier.Cost, error) {
	// hier.Predict numbers ranks node by node.
	var order []int
	var counts []string
	for _, node := range e.Nodes {
		counts = append(counts, strconv.Itoa(len(node.Groups)))
		for _, group := range node.Groups {
			order = append(order, l.domainOf[group[0]])
		}
	}
	crossing := callOf(s)
	crossing.Root = slices.Index(order, crossing.Root)
	onLane, err := hier.Predict(strings.Join(counts, ","), crossing, opts...)
	if err != nil {
		return nil, err
	}
	e.Algorithm, e.Transport, e.Compression = onLane.Algorithm, onLane.Transport, onLane.Compression
	costs := make([]hier.Cost, len(order))
	for i, domain := range order {
		costs[domain] = onLane.Ranks[i]
	}
	return costs, nil
}

// predictDirect is predictOnHost under GPUDirect RDMA. It runs each leader's lane dry.
func (l *layout) predictDirect(e *hier.Explanation, s call.Signature) (costs []hier.Cost) {
	nodes := len(l.domains)
	algorithm, why := directAlgorithm(s, nodes)
	e.Algorithm = hier.Choice{Name: algorithm.Name, Why: why}
	e.Transport = hier.Choice{Name: "verbs", Why: "GPUDirect RDMA needs them"}
	buffer, inbox := make([]byte, s.Bytes(nodes)), make([]byte, s.Bytes(nodes))
	for me := range nodes {
		meter := kernel.Meter{Dry: true}
		lane := inter.NewLane(nil, nil, &meter)
		lane.SetInbox(inbox)
		lane.SetCombine(func(_, _ []byte) error { return nil })
		lane.Start(algorithm, problemOf(s, me, nodes), buffer, &kernel.Reducer{InSize: s.Type.Size()})
		_, _ = lane.Advance(nil) // a dry lane neither waits nor fails
		costs = append(costs, hier.Cost{BytesSent: meter.BytesSent, Messages: meter.Messages, Operations: meter.Operations})
	}
	return costs
}
