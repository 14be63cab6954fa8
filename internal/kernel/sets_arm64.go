//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

func vectorSets() []instructionSet {
	if !cpu.ARM64.HasASIMD {
		return nil
	}
	return []instructionSet{{"neon", neonKernels, neonInt8}}
}
