package main

import (
	"fmt"
	"path"
	"slices"
	"time"
)

// A scenario is one layout on one kind of link.
type scenario struct {
	name   string
	layout string
	// rate is that of the links between test hosts: "none" for no limit, or "" for one node.
	rate string
	// roundTrip, if not 0, is the delay that scripts/add-delay puts between two hosts.
	roundTrip time.Duration
	// capped limits each TCP connection to capMbit, with scripts/cap-flows.
	capped bool
	// A run draws its sizes up to longest, unless they are given.
	longest int
	sizes   []int
	// busy puts a process that never sleeps on each core.
	busy bool
	// againstFloor, if not 0, is the number of calls to time against the link's own limit, in place of the peers.
	againstFloor int
	// fixedCollective, if set, is raced whatever the flag says, and against Open MPI too.
	fixedCollective string
	// variants, if set, are the settings under which hiercoll runs, in turns.
	variants []string
	// preloadInto, if set, is the one peer that runs: with the library of the folder mpi preloaded, and without it.
	preloadInto string
	// onRequest keeps the case out of a run that names none.
	onRequest bool
}

const kib, mib = 1 << 10, 1 << 20

// The rates of a link with delay and of a capped connection, in Mbit/s.
const delayedMbit, capMbit = 1000, 500

var (
	bcasts       = []string{"HIER_BCAST=multicast", "HIER_BCAST=chain"}
	encryptions  = []string{"HIER_ENCRYPT=on", "HIER_ENCRYPT=off"}
	compressions = []string{"HIER_COMPRESS=off", "HIER_COMPRESS=bf16", "HIER_COMPRESS=int8"}
)

var scenarios = append([]scenario{
	{name: "1x2", layout: "2", longest: 160_000_000},
	{name: "1x2-listed", layout: "2", sizes: []int{8, kib, 16 * kib, 256 * kib, mib, 4 * mib, 25 * mib, 160_000_000}},
	{name: "1x8", layout: "8", longest: 25 * mib},
	{name: "2x1", layout: "2x1", rate: "none", longest: 25 * mib},
	{name: "2x2", layout: "2x2", rate: "10gbit", longest: 25 * mib},
	{name: "2x2-busy", layout: "2x2", rate: "10gbit", sizes: []int{8, 16 * kib}, busy: true},
	{name: "1x2-preload", layout: "2", longest: 160_000_000, preloadInto: "Open MPI"},
	{name: "1x2-preload-mpich", layout: "2", longest: 160_000_000, preloadInto: "MPICH"},
	{name: "2x2-preload", layout: "2x2", rate: "10gbit", longest: 25 * mib, preloadInto: "Open MPI"},
	{name: "4,4", layout: "4,4", rate: "1gbit", sizes: []int{25 * mib}, againstFloor: 5},
	{name: "3,1,2", layout: "3,1,2", rate: "1gbit", sizes: []int{25 * mib}, againstFloor: 5},
	{name: "6x4", layout: "6x4", rate: "1gbit", sizes: []int{160_000_000}, againstFloor: 3},
	{name: "4x1-multicast", layout: "4x1", rate: "1gbit", sizes: []int{25 * mib}, againstFloor: 5, fixedCollective: "bcast", variants: bcasts},
	{name: "8x1-multicast", layout: "8x1", rate: "100mbit", sizes: []int{256 * kib}, againstFloor: 21, fixedCollective: "bcast", variants: bcasts},
	{name: "4,4-encrypted", layout: "4,4", rate: "1gbit", sizes: []int{25 * mib}, againstFloor: 5, variants: encryptions},
	{name: "2x1-encrypted", layout: "2x1", rate: "none", sizes: []int{8, 16 * kib, 4 * mib}, variants: encryptions},
}, slowLinkScenarios()...)

func slowLinkScenarios() (all []scenario) {
	for _, layout := range []string{"2x1", "4x1", "5x1"} {
		for _, ms := range []float64{0.2, 2, 10, 50} {
			all = append(all, scenario{name: fmt.Sprintf("%s-%gms", layout, ms), layout: layout, rate: "1gbit",
				roundTrip: time.Duration(ms * float64(time.Millisecond)), longest: 25 * mib, onRequest: true})
		}
	}
	for _, layout := range []string{"2x1", "2x2"} {
		all = append(all, scenario{name: layout + "-capped", layout: layout, rate: "none",
			capped: true, sizes: []int{mib, 4 * mib, 25 * mib}, onRequest: true})
	}
	for _, layout := range []string{"2x2", "3x1"} {
		all = append(all, scenario{name: layout + "-int8", layout: layout, rate: "1gbit",
			sizes: []int{25 * mib}, againstFloor: 5, variants: compressions, onRequest: true})
	}
	return all
}

// isShaped is true if the links have a delay or a cap.
func (c scenario) isShaped() bool { return c.roundTrip > 0 || c.capped }

// choose returns the cases that match each glob in turn. With no glob it returns the default ones.
func choose(globs []string) (chosen []scenario, err error) {
	if len(globs) == 0 {
		return slices.DeleteFunc(slices.Clone(scenarios), func(c scenario) bool { return c.onRequest }), nil
	}
	for _, glob := range globs {
		before := len(chosen)
		for _, c := range scenarios {
			if matches, _ := path.Match(glob, c.name); matches { // a malformed glob matches nothing
				chosen = append(chosen, c)
			}
		}
		if len(chosen) == before {
			return nil, fmt.Errorf("no case matches %q", glob)
		}
	}
	return chosen, nil
}
