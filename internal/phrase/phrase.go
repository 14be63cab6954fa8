// Package phrase holds the words of errors and log lines, with their ranks as values.
//
// A rank has several numbers: one in each communicator, and perhaps one in PyTorch's or MPI's
// world. A Phrase can cross the network and be renumbered. It becomes text once, for its reader: see [Labels].
package phrase

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A Phrase is a sentence, or a part of one.
type Phrase []part

type part struct {
	Kind  partKind `json:",omitempty"`
	Words string   `json:",omitempty"`
	Rank  int      `json:",omitempty"`
}

type partKind uint8

const (
	words partKind = iota
	rank
	timeout
)

// A Rank marks an argument of [Of] as a rank of the communicator.
type Rank int

// Timeout stands for whatever sets the reader's timeout, as in "raise HIER_TIMEOUT".
var Timeout = Phrase{{Kind: timeout}}

// A Phraser is a value whose text names ranks.
type Phraser interface{ Phrase() Phrase }

var verbs = regexp.MustCompile(`%[-+# .0-9]*(?:\[(\d+)\])?[a-zA-Z%]`)

// Of is fmt.Sprintf, except that it keeps each Rank as a value, also inside a Phraser.
func Of(format string, args ...any) (p Phrase) {
	end, next := 0, 0
	for _, at := range verbs.FindAllStringSubmatchIndex(format, -1) {
		verb := format[at[0]:at[1]]
		p, end = p.plus(format[end:at[0]]), at[1]
		if verb == "%%" {
			p = p.plus("%")
			continue
		} else if at[2] >= 0 { // as in %[2]d
			index, _ := strconv.Atoi(format[at[2]:at[3]])
			verb, next = format[at[0]:at[2]-1]+format[at[3]+1:at[1]], index-1
		}
		switch arg := args[next].(type) {
		case Rank:
			p = append(p, part{Kind: rank, Rank: int(arg)})
		case Phraser:
			p = append(p, arg.Phrase()...)
		default:
			p = p.plus(fmt.Errorf(verb, arg).Error()) // Errorf knows %w too
		}
		next++
	}
	return p.plus(format[end:])
}

func (p Phrase) plus(text string) Phrase {
	if last := len(p) - 1; last >= 0 && p[last].Kind == words {
		p[last].Words += text
	} else if text != "" {
		return append(p, part{Words: text})
	}
	return p
}

// Ranks names a list of ranks, briefly however long it is.
func Ranks(ranks []int) Phrase {
	const shown = 8
	if len(ranks) == 1 {
		return Of("rank %d", Rank(ranks[0]))
	}
	p, separator := Of("ranks"), " "
	for _, r := range ranks[:min(shown, len(ranks))] {
		p, separator = Of("%v%s%d", p, separator, Rank(r)), ", "
	}
	if len(ranks) > shown {
		return Of("%v and %d more", p, len(ranks)-shown)
	}
	return p
}

// Phrase returns p, which is thus a Phraser.
func (p Phrase) Phrase() Phrase { return p }

// String is p for a reader who knows the communicator's own ranks.
func (p Phrase) String() string { return (*Labels)(nil).Text(p) }

// Renumber returns p in another communicator, where rank r is ranks[r], or -1 if it has yet to join.
func (p Phrase) Renumber(ranks []int) Phrase {
	p = slices.Clone(p)
	for i, each := range p {
		if each.Kind != rank || each.Rank < 0 || each.Rank >= len(ranks) {
			continue
		}
		if p[i].Rank = ranks[each.Rank]; p[i].Rank < 0 {
			p[i] = part{Words: fmt.Sprint(each.Rank, " (a new one)")}
		}
	}
	return p
}

// Shorten cuts p after about so many bytes.
func (p Phrase) Shorten(limit int) Phrase {
	const partBytes = 24 // what a part adds in JSON
	for i, each := range p {
		if len(each.Words) > limit {
			return append(p[:i:i], part{Words: strings.ToValidUTF8(each.Words[:max(0, limit)], "") + "..."})
		}
		limit -= len(each.Words) + partBytes
	}
	return p
}

// Errorf is fmt.Errorf for an error that names ranks.
func Errorf(format string, args ...any) error {
	return &phrasedError{fmt.Errorf(format, args...), Of(format, args...)}
}

type phrasedError struct {
	error
	phrase Phrase
}

func (e *phrasedError) Phrase() Phrase { return e.phrase }
func (e *phrasedError) Unwrap() error  { return e.error }
