// Package bench measures collectives, and checks their results.
package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// Limits on a request.
const (
	maxSizes      = 10000
	maxIterations = 10_000_000
)

// A Request is a benchmark as the user asked for it.
type Request struct {
	Collective, Type, Op string
	Root                 int

	Min, Max, Step string
	Factor         int
	Sizes          []string

	Iterations, Warmups, Check     int
	Alloc, InPlaceOnly, CompareSHM bool
	OnGPU                          bool
}

// A Plan is a Request, checked.
type Plan struct {
	Request
	kind  call.Kind
	calls []call.Signature
}

// Plan checks r for a job of so many ranks.
func (r Request) Plan(ranks int) (*Plan, error) {
	kind, kindErr := call.ParseKind(r.Collective)
	types, typeErr := oneOrAll(r.Type, kernel.NumTypes, call.ParseType)
	ops, opErr := oneOrAll(r.Op, kernel.NumOps, call.ParseOp)
	sizes, sizeErr := r.sizes()
	if err := errors.Join(kindErr, typeErr, opErr, sizeErr, r.checkCounts(ranks)); err != nil {
		return nil, err
	}
	if !kind.Is(call.Measurable) {
		return nil, fmt.Errorf("%v cannot be measured: use one of %s", kind, strings.Join(call.Names(call.Measurable), ", "))
	}
	p := &Plan{Request: r, kind: kind}
	if kind == call.Barrier {
		p.calls = []call.Signature{{Kind: kind}}
		return p, r.checkOnGPU(p.calls[0])
	}
	if !kind.Reduces() {
		ops = []kernel.Op{kernel.Sum}
	}
	var unsupported error
	for _, t := range types {
		for _, op := range ops {
			s := call.Signature{Kind: kind, Type: t, Op: op}
			if kind.Rooted() {
				s.Root = int16(r.Root)
			}
			unsupported = cmp.Or(s.CheckOp(), r.checkOnGPU(s))
			if unsupported != nil {
				continue
			}
			for _, size := range sizes {
				s.Count = int64(t.Count(size) / kind.Blocks(ranks))
				p.calls = append(p.calls, s)
			}
		}
	}
	p.calls = slices.Compact(p.calls)
	if len(p.calls) == 0 {
		return nil, unsupported
	}
	return p, nil
}

func oneOrAll[T ~uint8](name string, count T, parse func(string) (T, error)) (all []T, err error) {
	if !strings.EqualFold(strings.TrimSpace(name), "all") {
		one, err := parse(name)
		return []T{one}, err
	}
	for value := range count {
		all = append(all, value)
	}
	return all, nil
}

func (r Request) checkCounts(ranks int) error {
	switch {
	case r.Iterations < 0 || r.Warmups < 0 || max(r.Iterations, r.Warmups) > maxIterations:
		return fmt.Errorf("-n and -w count calls: use 0 to %d", maxIterations)
	case r.Check < 0:
		return errors.New("-c is negative: use 1 to check the results, or 0")
	case r.Root < 0 || r.Root >= ranks:
		return call.BadRoot(r.Root, ranks)
	}
	return nil
}

func (r Request) sizes() (sizes []int, err error) {
	parse := func(flag, text string) int {
		size, sizeErr := config.ParseSize(text)
		if sizeErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", flag, sizeErr))
		}
		return size
	}
	for _, text := range r.Sizes {
		sizes = append(sizes, parse("--sizes", text))
	}
	if len(sizes) > 0 {
		return sizes, err
	}
	first, step := parse("-b", r.Min), parse("-i", cmp.Or(r.Step, "0"))
	last := max(first, 32<<20)
	if r.Max != "" {
		last = parse("-e", r.Max)
	}
	switch {
	case err != nil:
		return nil, err
	case last < first:
		return nil, fmt.Errorf("-e %s is less than -b %s: swap them", r.Max, r.Min)
	case step == 0 && first < last && (r.Factor < 2 || r.Factor > 1024):
		return nil, fmt.Errorf("-f %d: use a factor from 2 to 1024, or give a step with -i", r.Factor)
	}
	for size := first; size <= last; {
		sizes = append(sizes, size)
		if len(sizes) > maxSizes {
			return nil, fmt.Errorf("that is more than the limit of %d sizes: take larger steps", maxSizes)
		}
		if step > 0 {
			size += step
		} else {
			size = max(size+1, size*r.Factor)
		}
	}
	return sizes, nil
}

// Iterations is the number of timed calls at a size, unless the user says.
func Iterations(bytes int) int { return min(200, max(5, (256<<20)/max(1, bytes))) }
