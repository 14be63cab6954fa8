// Package host tells a rank where on its machine it runs, and within what limits.
package host

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/topo"
)

// A Place is where a rank's CPUs lie. A level is topo.None unless they all lie in one group of it.
type Place struct {
	NUMA, L3 int
	// NearNIC says that the network interface in use is on the rank's NUMA node.
	NearNIC bool
}

// Unpinned is the Place of a rank that may run anywhere.
var Unpinned = Place{NUMA: topo.None, L3: topo.None}

// PlaceOf returns the Place of a rank that runs on cpus and uses the interface nic.
func PlaceOf(m *topo.Machine, cpus []int, nic string) Place {
	place, first := Unpinned, true
	for _, cpu := range m.CPUs {
		if _, used := slices.BinarySearch(cpus, cpu.ID); !used {
			continue
		}
		if first {
			place, first = Place{NUMA: cpu.NUMA, L3: cpu.L3}, false
		}
		if cpu.NUMA != place.NUMA {
			place.NUMA = topo.None
		}
		if cpu.L3 != place.L3 {
			place.L3 = topo.None
		}
	}
	place.NearNIC = place.NUMA != topo.None && slices.Contains(m.NICs, topo.Device{Name: nic, NUMA: place.NUMA})
	return place
}

// Shares divides the allowed CPUs among ranks, so that neighbouring ranks are
// near each other. Ranks get whole cores if there are enough, or else threads;
// with fewer threads than ranks, neighbours share one.
func Shares(m *topo.Machine, ranks int) [][]int {
	cpus := slices.DeleteFunc(slices.Clone(m.CPUs), func(cpu topo.CPU) bool { return !slices.Contains(m.Allowed, cpu.ID) })
	slices.SortStableFunc(cpus, func(a, b topo.CPU) int {
		return cmp.Or(a.Package-b.Package, a.NUMA-b.NUMA, a.L3-b.L3, a.Core-b.Core)
	})
	var cores, threads [][]int
	for i, cpu := range cpus {
		if i == 0 || cpu.Core != cpus[i-1].Core || cpu.Core == topo.None {
			cores = append(cores, nil)
		}
		cores[len(cores)-1] = append(cores[len(cores)-1], cpu.ID)
		threads = append(threads, []int{cpu.ID})
	}
	units := cores
	if len(cores) < ranks {
		units = threads
	}
	shares := make([][]int, ranks)
	if len(units) == 0 {
		return shares
	}
	for rank := range shares {
		first := rank * len(units) / ranks
		shares[rank] = slices.Concat(units[first:max(first+1, (rank+1)*len(units)/ranks)]...)
		slices.Sort(shares[rank])
	}
	return shares
}
