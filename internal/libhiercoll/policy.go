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
}

// leastBytes are the sizes below which MPI is faster, by kind. The size of an Allgather or a ReduceScatter is
// that of all blocks. They were measured by timing the MPI_ and PMPI_ forms in turns within one job, on 1x2, 1x4, 2x1 and 2x2.
type leastBytes map[call.Kind]int

const (
	kib   = 1 << 10
	never = math.MaxInt
	// leastBesideDevices is the least size in a job with GPUs. It pays for the extra round that asks whether any rank's buffer is on a GPU.
	leastBesideDevices = 16 * kib
	// fewRanks is the most ranks on one node that have been measured.
	fewRanks = 4
)

// In MPI the senders of a small Bcast or Reduce return at once. hiercoll cannot be as fast, because it waits to compare signatures.
func (p placement) leastBytes() leastBytes {
	switch {
	case p.nodes == 1 && !p.isOpenMPI && p.ranks <= fewRanks: // for a short Allreduce, the winner depends on the processor
		return leastBytes{call.Reduce: 4 * kib, call.Bcast: 512 * kib, call.Allreduce: kib}
	case p.nodes == 1 && !p.isOpenMPI:
		return leastBytes{call.Reduce: 4 * kib, call.Bcast: 512 * kib}
	case p.nodes == 1 && p.ranks <= fewRanks: // Open MPI's shortest calls take less time than entering and leaving Go
		return leastBytes{call.Reduce: 4 * kib, call.Bcast: 64 * kib, call.Allreduce: 512, call.Allgather: kib, call.ReduceScatter: kib, call.Barrier: never}
	case p.nodes == 1:
		return leastBytes{call.Reduce: 4 * kib, call.Bcast: 64 * kib}
	case p.nodes == p.ranks: // with one rank a node, only long calls repay the signature exchange
		return leastBytes{call.Reduce: 4 * kib, call.Bcast: 32 * kib, call.Allgather: 128 * kib, call.ReduceScatter: 128 * kib}
	}
	return leastBytes{call.Reduce: 4 * kib, call.Bcast: 32 * kib}
}

// leastServed is the smallest size at which hiercoll serves a kind of call. It is 0 if a setting forces the algorithm or reproducibility.
func (p placement) leastServed(kind call.Kind, settings *config.Config) int {
	if _, isForced := settings.Given[config.AlgorithmSettings[kind]]; isForced || settings.Linear || settings.Reproducible && kind.Reduces() {
		return 0
	}
	if p.hasDevices && kind != call.Barrier {
		return max(p.leastBytes()[kind], leastBesideDevices)
	}
	return p.leastBytes()[kind]
}
