//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

func vectorSets() []instructionSet {
	var sets []instructionSet
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL {
		sets = append(sets, instructionSet{"avx512", avx512Kernels})
	}
	// The half-float kernels also use F16C, which x86-64-v3 has along with these two.
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA {
		sets = append(sets, instructionSet{"avx2", avx2Kernels})
	}
	return sets
}
