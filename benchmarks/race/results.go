package main

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot/plotter"

	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/config"
)

// A series is one contender's times, by round and size. A round that it missed is nil.
type series struct {
	name   string
	ours   bool
	rounds [][]float64
}

type results []*series

func (rs *results) add(name string, ours bool, times []float64) {
	if !slices.ContainsFunc(*rs, func(s *series) bool { return s.name == name }) {
		*rs = append(*rs, &series{name: name, ours: ours})
	}
	s := (*rs)[slices.IndexFunc(*rs, func(s *series) bool { return s.name == name })]
	s.rounds = append(s.rounds, times)
}

// medians returns, for each size, the median over the rounds of a figure.
func (s *series) medians(sizes int, figure func(round, size int) float64) []float64 {
	medians := slices.Repeat([]float64{math.NaN()}, sizes)
	for size := range medians {
		var figures []float64
		for round, times := range s.rounds {
			if times != nil {
				figures = append(figures, figure(round, size))
			}
		}
		slices.Sort(figures)
		if len(figures) > 0 {
			medians[size] = figures[len(figures)/2]
		}
	}
	return medians
}

func (rs results) bestPeer(round, size int) float64 {
	best := math.Inf(1)
	for _, s := range rs {
		if !s.ours && s.rounds[round] != nil {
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
	fmt.Printf("\n%s, in µs\n\n| Bytes |", title)
	for _, size := range r.sizes {
		fmt.Printf(" %s |", config.FormatSize(size))
	}
	fmt.Printf("\n|%s\n", strings.Repeat("---|", len(r.sizes)+1))

	var curves []bench.Curve
	for _, s := range r.results {
		times := s.medians(len(r.sizes), func(round, size int) float64 { return s.rounds[round][size] })
		printRow(s.name, times, 3)
		curve := bench.Curve{Name: s.name}
		for i, time := range times {
			curve.Points = append(curve.Points, plotter.XY{X: float64(r.sizes[i]), Y: time})
		}
		if !math.IsNaN(times[0]) {
			curves = append(curves, curve)
		}
	}
	for _, s := range r.results {
		if s.ours {
			r.printRatios(s)
		}
	}
	if r.plots == "" || r.againstFloor > 0 {
		return nil
	}
	return bench.Draw(filepath.Join(r.plots, r.collective+"-"+r.name+".svg"), title, curves)
}

func (r *race) printRatios(s *series) {
	ratios := s.medians(len(r.sizes), func(round, size int) float64 { return r.bestPeer(round, size) / s.rounds[round][size] })
	logs := 0.0
	for i, ratio := range ratios {
		logs += math.Log(ratio)
		if r.againstFloor > 0 {
			ratios[i] = 1 / ratio
		}
	}
	if r.againstFloor > 0 {
		printRow("**time over the floor**", ratios, 4)
	} else {
		printRow(fmt.Sprintf("**best peer / %s** (geometric mean %.2f)", s.name, math.Exp(logs/float64(len(ratios)))), ratios, 3)
	}
}

func printRow(name string, figures []float64, digits int) {
	fmt.Printf("| %s |", name)
	for _, x := range figures {
		decimals := digits - 1 - int(math.Floor(math.Log10(min(max(x, 1), 1e9))))
		fmt.Printf(" %s |", strconv.FormatFloat(x, 'f', max(0, min(digits, decimals)), 64))
	}
	fmt.Println()
}
