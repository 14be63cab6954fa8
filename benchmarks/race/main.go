// Command race times hiercoll and its peers in turns, and prints Markdown tables.
// benchmarks/run installs the peers and starts it; docs/performance.md has the method.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

type settings struct {
	tools, plots         string
	collective, datatype string
	rounds, count        int
	isSweep              bool
	only                 *regexp.Regexp
}

var collectives = []string{"allreduce", "reduce", "bcast", "allgather", "reducescatter", "barrier", "gather", "alltoall", "pingpong"}

func main() {
	log.SetFlags(0)
	var s settings
	var sizes []int
	seeds := []uint64{rand.Uint64N(1e6), rand.Uint64N(1e6), rand.Uint64N(1e6)}
	flag.StringVar(&s.tools, "tools", "", "the folder that benchmarks/run has filled")
	flag.StringVar(&s.plots, "plots", "", "a folder for a plot of each case")
	flag.StringVar(&s.collective, "collective", "", "one or more, with commas, of "+strings.Join(collectives, ", ")+" (default: allreduce, or in a sweep all)")
	flag.StringVar(&s.datatype, "type", "float32", "float32, float64 or bfloat16")
	flag.BoolVar(&s.isSweep, "sweep", false, "race every collective, also through the preloaded library and PyTorch, and print the worst ratios first (default cases: 1x2 2x2)")
	flag.IntVar(&s.rounds, "rounds", 3, "turns for each contender, in each run")
	flag.IntVar(&s.count, "count", 0, fmt.Sprintf("how many sizes a run draws (default: %d, or %d on links with delay)", usualCount, delayedCount))
	flag.Func("seeds", "a seed for each run, with commas (default: three random ones)", func(list string) error {
		seeds = nil
		for text := range strings.SplitSeq(list, ",") {
			seed, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
			if err != nil {
				return errors.New("give whole numbers, with commas")
			}
			seeds = append(seeds, seed)
		}
		return nil
	})
	flag.Func("peers", "race only the peers whose names match this regular expression", func(text string) (err error) {
		s.only, err = regexp.Compile(text)
		return err
	})
	flag.Func("sizes", "these sizes, with commas, in place of drawn ones", func(list string) error {
		for text := range strings.SplitSeq(list, ",") {
			size, err := config.ParseSize(text)
			sizes = append(sizes, size)
			if err != nil {
				return err
			}
		}
		return nil
	})
	names := map[bool][]string{}
	for _, c := range scenarios {
		names[c.onRequest] = append(names[c.onRequest], c.name)
	}
	flag.Usage = func() {
		log.Printf("usage: benchmarks/run [flags] [CASE...]\nA case may be a glob, such as '*-10ms'.\ndefault cases: %s\nother cases: %s",
			strings.Join(names[false], " "), strings.Join(names[true], " "))
		flag.PrintDefaults()
	}
	flag.Parse()
	globs := flag.Args()
	if len(globs) == 0 && s.isSweep {
		globs = []string{"1x2", "2x2"}
	}
	chosen, err := choose(globs)
	if err != nil {
		flag.Usage()
		log.Fatalf("race: %v", err)
	}
	raced := strings.Split(cmp.Or(s.collective, "allreduce"), ",")
	if s.isSweep && s.collective == "" {
		raced = collectives
	}
	if s.rounds < 1 || slices.ContainsFunc(raced, func(name string) bool { return !slices.Contains(collectives, name) }) || s.count < 0 || !slices.Contains([]string{"float32", "float64", "bfloat16"}, s.datatype) {
		flag.Usage()
		log.Fatal("race: a collective, the type or a number is not one of those above")
	}
	sizes = slices.Compact(slices.Sorted(slices.Values(sizes)))

	fmt.Printf("%s, %s kernels; median of %d rounds. Where a ratio is above 1, the name after the slash is faster.\n", host.CPUName(), kernel.InstructionSet(), s.rounds)
	var all []summary
	for _, collective := range raced {
		for _, c := range chosen {
			s.collective = collective
			all = append(all, raceSeeds(s, c, sizes, seeds)...)
		}
	}
	if s.isSweep {
		printWorstFirst(all)
	}
}

// raceSeeds runs a case once for each seed, and returns the medians of the runs.
func raceSeeds(s settings, c scenario, sizes []int, seeds []uint64) []summary {
	if s.collective = cmp.Or(c.fixedCollective, s.collective); s.collective == "barrier" {
		c.sizes = []int{0}
	} else if sizes != nil {
		c.sizes = sizes
	}
	var runs [][]summary
	for _, seed := range seeds {
		r := newRace(s, c, seed)
		if err := r.run(); err != nil {
			log.Fatalf("race: %s: %v", c.name, err)
		}
		runs = append(runs, r.summaries)
	}
	printHeadline(s.collective+", "+c.name, runs)
	return medianOfRuns(runs)
}
