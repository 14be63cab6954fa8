package phrase

import (
	"strconv"
	"strings"
	"sync/atomic"
)

// Labels name a job that is one group in a larger one, as each of PyTorch's process groups is. People
// know its ranks by their numbers in the larger job. Nil Labels leave every name as it is.
type Labels struct {
	Job   string // the same for all groups of the larger job
	Group string
	// Renamed, if it holds a name, takes the place of Group. PyTorch describes a group only after making it.
	Renamed *atomic.Pointer[string]
	Number  int   // tells this process's groups apart
	Ranks   []int // in the larger job
	// Timeout names what sets the timeout there, if HIER_TIMEOUT does not.
	Timeout string
}

// Name is what people call the group.
func (l *Labels) Name() string {
	if l.Renamed != nil && l.Renamed.Load() != nil {
		return *l.Renamed.Load()
	}
	return l.Group
}

// Rank is a rank's number in the larger job.
func (l *Labels) Rank(rank int) int {
	if l == nil || rank < 0 || rank >= len(l.Ranks) {
		return rank
	}
	return l.Ranks[rank]
}

// Subset returns the labels of a group of some of these ranks.
func (l *Labels) Subset(ranks []int) *Labels {
	if l == nil {
		return nil
	}
	subset := *l
	subset.Ranks = nil
	for _, rank := range ranks {
		subset.Ranks = append(subset.Ranks, l.Rank(rank))
	}
	return &subset
}

// Text turns a phrase into text, for people who know these labels.
func (l *Labels) Text(p Phraser) string {
	var text strings.Builder
	for _, each := range p.Phrase() {
		switch {
		case each.Kind == words:
			text.WriteString(each.Words)
		case each.Kind == rank:
			text.WriteString(strconv.Itoa(l.Rank(each.Rank)))
		case l != nil && l.Timeout != "":
			text.WriteString(l.Timeout)
		default:
			text.WriteString("HIER_TIMEOUT")
		}
	}
	return text.String()
}

// Sprintf is Text of a new phrase.
func (l *Labels) Sprintf(format string, args ...any) string { return l.Text(Of(format, args...)) }
