package setup

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
)

// The levels of SplitType.
const (
	Node = iota
	NUMA
	L3
	Leaders
)

// Split returns the ranks that give this rank's colour, in order of key. A negative colour gives none.
func (p *Path) Split(c step.Call, color, key int) ([]int, error) {
	type entry struct{ color, key int64 }
	entries, err := step.Allgather(c, entry{int64(color), int64(key)})
	if err != nil || color < 0 {
		return nil, err
	}
	ranks := p.RanksWhere(func(rank int) bool { return entries[rank].color == int64(color) })
	slices.SortStableFunc(ranks, func(x, y int) int { return cmp.Compare(entries[x].key, entries[y].key) })
	return ranks, nil
}

// SplitType returns the ranks on this rank's node, NUMA node or L3 cache. For Leaders, it returns each node's first rank, on those ranks only.
func (p *Path) SplitType(c step.Call, level int) ([]int, error) {
	me, seen := p.Members[p.Rank], map[int]bool{}
	belongs := map[int]func(other plan.Member) bool{
		Node: func(other plan.Member) bool { return other.Node == me.Node },
		NUMA: func(other plan.Member) bool { return other.Node == me.Node && other.NUMA == me.NUMA },
		L3: func(other plan.Member) bool {
			return other.Node == me.Node && other.NUMA == me.NUMA && other.L3 == me.L3
		},
		Leaders: func(other plan.Member) bool {
			first := !seen[other.Node]
			seen[other.Node] = true
			return first && p.LocalRank == 0
		},
	}[level]
	if belongs == nil {
		return nil, fault.New(fault.Invalid, p.Rank, "%d is not a level: use Node, NUMA, L3 or Leaders", level)
	}
	levels, err := step.Allgather(c, int64(level))
	if err != nil {
		return nil, err
	}
	if odd, usual := call.OddAndUsual(levels); odd >= 0 {
		return nil, fault.CallsDiffer(odd, usual, phrase.Of("SplitType(level %d)", levels[usual]), odd, phrase.Of("SplitType(level %d)", levels[odd]))
	}
	return p.RanksWhere(func(rank int) bool { return belongs(p.Members[rank]) }), nil
}

// DupSettings returns the communicator's settings, changed by the options of all ranks.
func (p *Path) DupSettings(c step.Call, options *config.Options) (*config.Config, error) {
	own, err := p.Settings.ForDup(options)
	if err != nil {
		return nil, fault.New(fault.Invalid, p.Rank, "%w", err)
	}
	byRank, err := step.AllgatherJSON(c, own.Changes(options))
	if err != nil {
		return nil, err
	}
	agreed, err := config.Agree(byRank)
	if err != nil {
		return nil, err
	}
	if own, err = own.With(agreed); err != nil {
		return nil, fault.New(fault.Invalid, p.Rank, "%w", err)
	}
	return own, nil
}
