package main

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot/plotter"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/config"
)

// A series is one contender's times, by round and size. A round that it missed is nil.
type series struct {
	name   string
	role   role
	rounds [][]float64
}

type results []*series

func (rs results) find(name string) *series {
	if i := slices.IndexFunc(rs, func(s *series) bool { return s.name == name }); i >= 0 {
		return rs[i]
	}
	return nil
}

func (rs *results) add(name string, role role, times []float64) {
	s := rs.find(name)
	if s == nil {
		s = &series{name: name, role: role}
		*rs = append(*rs, s)
	}
	s.rounds = append(s.rounds, times)
}

// medians returns, for each size, the median over the rounds of a figure.
func (s *series) medians(sizes int, figure func(round, size int) float64) []float64 {
	medians := make([]float64, sizes)
	for size := range medians {
		var figures []float64
		for round, times := range s.rounds {
			if times != nil {
				figures = append(figures, figure(round, size))
			}
		}
		medians[size] = math.NaN()
		if figures != nil {
			medians[size] = stats.Median(figures)
		}
	}
	return medians
}

func (rs results) bestPeer(round, size int) float64 {
	best := math.Inf(1)
	for _, s := range rs {
		if s.role == peer && s.rounds[round] != nil {
			best = min(best, s.rounds[round][size])
		}
	}
	return best
}

func (r *race) report() error {
	title := fmt.Sprintf("%s of %s, %s", r.collective, r.datatype, r.name)
	if r.rate != "" {
		title += ", link rate " + r.rate
	}
	if r.roundTrip > 0 {
		title += ", round trip " + r.roundTrip.String()
	}
	if r.capped {
		title += fmt.Sprintf(", %dmbit for each connection", capMbit)
	}
	drawn := ""
	if r.isDrawn {
		drawn = fmt.Sprintf(", seed %d", r.seed)
	}
	fmt.Printf("\n%s%s, in µs\n\n| Bytes |", title, drawn)
	for _, size := range r.sizes {
		fmt.Printf(" %s |", config.FormatSize(size))
	}
	fmt.Printf("\n|%s\n", strings.Repeat("---|", len(r.sizes)+1))

	var curves []bench.Curve
	for _, s := range r.results {
		times := s.medians(len(r.sizes), func(round, size int) float64 { return s.rounds[round][size] })
		printRow(s.name, times)
		curve := bench.Curve{Name: s.name}
		for i, time := range times {
			curve.Points = append(curve.Points, plotter.XY{X: float64(r.sizes[i]), Y: time})
		}
		if !math.IsNaN(times[0]) && s.role != limit { // the floor of a small call would stretch the axis
			curves = append(curves, curve)
		}
	}
	for _, s := range r.results {
		if s.role != peer && s.role != limit {
			r.compare(s)
		}
	}
	if r.plots == "" || r.againstFloor > 0 {
		return nil
	}
	return bench.Draw(filepath.Join(r.plots, r.collective+"-"+r.name+".svg"), title, curves)
}

// A summary is one run's ratios over all sizes. Above 1, the contender after the slash is faster.
type summary struct {
	name        string
	worst, mean float64
	where       string // the call and the case
	worstSize   int
}

// compare prints how a series of ours, or of the bare loop, stands against what it is measured by.
func (r *race) compare(s *series) {
	floor := r.find(wireFloor)
	if r.againstFloor > 0 {
		r.summarizeAgainst(floor, s)
		return
	}
	if s.role == inPyTorch {
		r.summarizeAgainst(r.find(gloo), s)
		return
	}
	r.summarize("best peer", s, r.bestPeer)
	if floor != nil { // no summary, since the floor leaves out the delay, which is all that a small call takes
		printRow(s.name+" / "+wireFloor, s.medians(len(r.sizes), func(round, size int) float64 { return s.rounds[round][size] / floor.rounds[round][size] }))
	}
	loop := r.find(strings.Replace(s.name, hiercoll, cLoop, 1))
	if r.variants != nil {
		loop = r.find(r.variants[0])
	}
	if s.role == ours && loop != nil && loop.name != s.name {
		r.summarizeAgainst(loop, s)
	}
}

func (r *race) summarizeAgainst(other, s *series) {
	if !slices.ContainsFunc(other.rounds, func(times []float64) bool { return times == nil }) {
		r.summarize(other.name, s, func(round, size int) float64 { return other.rounds[round][size] })
	}
}

func (r *race) summarize(name string, s *series, other func(round, size int) float64) {
	ratios := s.medians(len(r.sizes), func(round, size int) float64 { return other(round, size) / s.rounds[round][size] })
	logs := 0.0
	for _, ratio := range ratios {
		logs += math.Log(ratio)
	}
	result := summary{name + " / " + s.name, slices.Min(ratios), math.Exp(logs / float64(len(ratios))), r.collective + ", " + r.name, r.sizes[slices.Index(ratios, slices.Min(ratios))]}
	r.summaries = append(r.summaries, result)
	printRow(fmt.Sprintf("**%s** (geometric mean %.2f)", result.name, result.mean), ratios)
}

// medianOfRuns returns the median over the runs of each figure.
func medianOfRuns(runs [][]summary) (medians []summary) {
	for _, first := range runs[0] {
		alike := slices.DeleteFunc(slices.Concat(runs...), func(s summary) bool { return s.name != first.name })
		slices.SortFunc(alike, func(a, b summary) int { return cmp.Compare(a.mean, b.mean) })
		mean := alike[len(alike)/2].mean
		slices.SortFunc(alike, func(a, b summary) int { return cmp.Compare(a.worst, b.worst) })
		median := alike[len(alike)/2]
		median.mean = mean
		medians = append(medians, median)
	}
	return medians
}

func printHeadline(title string, runs [][]summary) {
	fmt.Printf("\n| %s: median of %d run(s) | Worst size | Geometric mean |\n|---|---|---|\n", title, len(runs))
	for _, s := range medianOfRuns(runs) {
		printRow(s.name, []float64{s.worst, s.mean})
	}
}

func printRow(name string, figures []float64) {
	const digits = 3
	fmt.Printf("| %s |", name)
	for _, x := range figures {
		decimals := digits - 1 - int(math.Floor(math.Log10(min(max(x, 1), 1e9))))
		fmt.Printf(" %s |", strconv.FormatFloat(x, 'f', max(0, min(digits, decimals)), 64))
	}
	fmt.Println()
}

// printWorstFirst is the result of a sweep: how each of our interfaces stands against its fastest peer.
func printWorstFirst(all []summary) {
	all = slices.DeleteFunc(all, func(s summary) bool { return strings.Contains(s.name, cLoop) })
	slices.SortFunc(all, func(a, b summary) int { return cmp.Compare(a.worst, b.worst) })
	fmt.Print("\n| The sweep, worst first | Worst size | Geometric mean |\n|---|---|---|\n")
	for _, s := range all {
		printRow(fmt.Sprintf("%s: %s, worst at %s", s.where, s.name, config.FormatSize(s.worstSize)), []float64{s.worst, s.mean})
	}
}
