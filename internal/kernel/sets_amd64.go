//go:build !purego

package kernel

import (
	"maps"
	"slices"

	"golang.org/x/sys/cpu"
)

func vectorSets() []instructionSet {
	// The half-float kernels also use F16C, which x86-64-v3 has along with these two.
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA {
		return nil
	}
	sets := []instructionSet{{"avx2", avx2Kernels, avx2Int8}}
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL {
		kernels := maps.Clone(avx2Kernels)
		maps.Copy(kernels, avx512Kernels)
		sets = slices.Insert(sets, 0, instructionSet{"avx512", kernels, avx2Int8})
	}
	return sets
}
