package main

import (
	"fmt"
	"math"
)

// These repeat the constants in package kernel's int8.go, which describes the format.
const (
	int8Block    = 128
	scaleBytes   = 4
	nanCode      = 1<<32 - 128 // as a 32-bit lane
	ditherBits   = 16
	ditherStride = 0x9E3779B9
	mixFirst     = 0x85EBCA6B
	mixSecond    = 0xC2B2AE35
	signBit      = 1 << 31
	infinityBits = 0x7F800000

	// Adding exponentOne to a magnitude carries into the sign just if it is not finite, so a signed maximum skips it.
	exponentOne = 1 << 23

	packSignature   = "(packed, values []byte, seed uint32)"
	unpackSignature = "(values, addends, packed []byte)"
)

var (
	floorBits       = math.Float32bits(0x1p-100)
	scaleFactorBits = math.Float32bits((1 + 0x1p-22) / 127)
	maxScaleBits    = math.Float32bits(8454659 * 0x1p98)
	fixedOneBits    = math.Float32bits(1 << ditherBits)

	// mixRounds are the steps of the hash: h = (h ^ h>>shift) * multiplier.
	mixRounds = [...]struct{ shift, multiplier uint32 }{{16, mixFirst}, {13, mixSecond}}
)

// strides is how far the seed moves in so many elements.
func strides(elements int) uint32 { return uint32(elements) * ditherStride }

// twice fills both lanes of a 64-bit word.
func twice(lane uint32) uint64 { return uint64(lane)<<32 | uint64(lane) }

func int8Declarations(set instructionSet) string {
	return fmt.Sprintf("\nvar %sInt8 = int8Kernels{%[1]sPackInt8, %[1]sUnpackInt8}\n\nfunc %[1]sPackInt8%s\nfunc %[1]sUnpackInt8%[3]s\n",
		set.name, packSignature, unpackSignature)
}
