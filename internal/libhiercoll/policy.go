//go:build linux && cgo

package main

import (
	"math"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
)

// A placement holds the facts that decide which of a communicator's calls are faster in hiercoll than in MPI. It is the same on all ranks.
type placement struct {
	ranks, nodes          int
	isOpenMPI, hasDevices bool
	isLent                bool // MPI has the better network, and only the lanes use it
}

// sizes is a range of bytes. The size of a call with a block for each rank is that of all blocks.
type sizes struct{ least, most int }

const (
	kib = 1 << 10
	// leastBesideDevices is the least size in a job with GPUs. It pays for the extra round that asks whether any rank's buffer is on a GPU.
	leastBesideDevices = 16 * kib
	// fewRanks is the most ranks on one node that have been measured.
	fewRanks = 4
)

var (
	always = from(0)
	never  = from(math.MaxInt)
)

func from(least int) sizes { return sizes{least, math.MaxInt} }

// fasterSizes has the sizes at which hiercoll is faster, by kind, from benchmarks/peers/thresholds.c on 1x2, 1x4, 2x1 and 2x2.
// In MPI the senders of a small call with a root return at once. hiercoll cannot be as fast, because it waits to compare signatures.
func (p placement) fasterSizes() map[call.Kind]sizes {
	faster := map[call.Kind]sizes{
		call.Allreduce: always, call.AllreduceFunc: always, call.Allgather: always, call.ReduceScatter: always, call.Alltoall: always, call.Barrier: always,
	}
	switch {
	case p.nodes > 1:
		faster[call.Reduce], faster[call.Bcast] = from(4*kib), from(32*kib)
		faster[call.Gather], faster[call.AllgatherV], faster[call.ReduceScatterV] = from(128*kib), from(128*kib), from(128*kib)
		faster[call.Alltoall] = sizes{0, 16 * kib} // longer blocks wait for the signature exchange, and have as far to go as MPI's
		if p.nodes == p.ranks {
			faster[call.ReduceScatter] = from(128 * kib)
		}
		return faster
	case p.isOpenMPI:
		faster[call.Reduce], faster[call.Gather], faster[call.Bcast], faster[call.Scatter] = from(kib), from(kib), from(2*kib), from(2*kib)
		faster[call.AllgatherV], faster[call.ReduceScatterV], faster[call.Scan] = from(8*kib), from(8*kib), sizes{2 * kib, 64 * kib}
		if p.ranks <= fewRanks { // between near cores, Open MPI's shortest calls take less time than entering and leaving Go
			faster[call.Allreduce], faster[call.Allgather], faster[call.ReduceScatter], faster[call.Alltoall] = from(512), from(kib), from(kib), from(kib)
		}
	default:
		// AlltoallV and GatherV are faster too, but programs give them more room than is sent, which MPI bears and hiercoll takes for a mismatch.
		for _, kind := range []call.Kind{call.AllgatherV, call.ReduceScatterV, call.Gather, call.Scatter, call.Scan} {
			faster[kind] = always
		}
		faster[call.Reduce], faster[call.Bcast] = from(4*kib), from(2<<20)
		if p.ranks <= fewRanks {
			faster[call.Allreduce] = from(4 * kib)
		}
	}
	if faster[call.Exscan] = faster[call.Scan]; p.ranks <= fewRanks {
		delete(faster, call.Barrier)
	}
	return faster
}

// servesAll reports whether the settings ask for every call that hiercoll can serve, from the first.
func servesAll(settings *config.Config) bool { return settings.MPI == config.All || settings.Linear }

// served is the sizes at which hiercoll serves a kind of call. That is all sizes if a setting forces the algorithm or reproducibility.
func (p placement) served(kind call.Kind, settings *config.Config) sizes {
	_, isForced := settings.Given[config.AlgorithmSettings[kind.WithEqualCounts()]]
	faster, isListed := p.fasterSizes()[kind]
	switch {
	case settings.MPI == config.None:
		return never
	case isForced || servesAll(settings) || settings.Reproducible && kind.Reduces():
		return always
	case !isListed, p.isLent && kind.Is(call.Blockwise): // a trial's outcome must not choose who sums
		return never
	case p.hasDevices && kind != call.Barrier:
		faster.least = max(faster.least, leastBesideDevices)
	}
	return faster
}
