package kernel

import (
	"encoding/binary"
	"math"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// The int8 format is a run of blocks, of which only the last may be short:
//
//	| scale: float32 | 128 codes: int8 | scale | codes | ...
//
// A code stands for code*scale. Rounding is stochastic, so errors cancel in a
// sum, but its random numbers are a hash, so every run gives the same bytes.
// gen/int8.go repeats these constants.
const (
	int8Block  = 128
	scaleBytes = 4
	maxCode    = 127
	nanCode    = -128
	ditherBits = 16

	// int8Floor is the least that a block's largest magnitude counts as. It keeps the scale's inverse finite.
	int8Floor = 0x1p-100
	// scaleFactor is enlarged by more than three roundings take away, so that no code passes maxCode.
	scaleFactor = (1 + 0x1p-22) / maxCode
	// maxScale is the largest at which maxCode unpacks to a finite number. MaxFloat32 still rounds to maxCode.
	maxScale = 8454659 * 0x1p98

	ditherStride = 0x9E3779B9 // from one element's seed to the next
	mixFirst     = 0x85EBCA6B // MurmurHash3's multipliers
	mixSecond    = 0xC2B2AE35

	signBit      = 1 << 31
	infinityBits = 0x7F800000
)

// int8Kernels convert one or more whole blocks of float32 values. Both are nil in pure Go.
type int8Kernels struct {
	packBlocks   func(packed, values []byte, seed uint32)
	unpackBlocks func(values, addends, packed []byte)
}

func int8Bytes(count int) int { return count + (count+int8Block-1)/int8Block*scaleBytes }

func (k int8Kernels) pack(packed, values []byte, seed uint32) {
	floats, done := raw.As[float32](values), 0
	if k.packBlocks != nil && len(floats) >= int8Block {
		done = len(floats) &^ (int8Block - 1)
		k.packBlocks(packed, values[:4*done], seed)
	}
	for ; done < len(floats); done += int8Block {
		packBlock(packed[int8Bytes(done):], floats[done:min(done+int8Block, len(floats))], seed+uint32(done)*ditherStride)
	}
}

func (k int8Kernels) unpack(values, addends, packed []byte) {
	floats, done := raw.As[float32](values), 0
	if k.unpackBlocks != nil && len(floats) >= int8Block {
		done = len(floats) &^ (int8Block - 1)
		k.unpackBlocks(values[:4*done], addends, packed)
	}
	for ; done < len(floats); done += int8Block {
		var rest []float32
		if addends != nil {
			rest = raw.As[float32](addends)[done:]
		}
		unpackBlock(floats[done:min(done+int8Block, len(floats))], rest, packed[int8Bytes(done):])
	}
}

func packBlock(packed []byte, values []float32, seed uint32) {
	largest := math.Float32bits(int8Floor)
	for _, x := range values {
		if magnitude := math.Float32bits(x) &^ signBit; magnitude < infinityBits {
			largest = max(largest, magnitude)
		}
	}
	scale, inverse := blockScale(math.Float32frombits(largest))
	binary.LittleEndian.PutUint32(packed, math.Float32bits(scale))
	codes := raw.As[int8](packed[scaleBytes:])[:len(values)]
	seed += largest * mixFirst // a value that stays the same gets a new dither when its block changes
	for i, x := range values {
		if bits := math.Float32bits(x); bits&^signBit < infinityBits {
			dither := int32(mix(seed^bits) >> (32 - ditherBits))
			codes[i] = int8((fixedPoint(x, inverse) + dither) >> ditherBits)
		} else {
			codes[i] = nanCode
		}
		seed += ditherStride
	}
}

func blockScale(largest float32) (scale, inverse float32) {
	scale = min(largest*scaleFactor, maxScale)
	return scale, (1 << ditherBits) / scale
}

// fixedPoint returns x in steps of the scale, with ditherBits of fraction. It is within maxCode steps of zero.
func fixedPoint(x, inverse float32) int32 { return int32(math.RoundToEven(float64(x * inverse))) }

// mix hashes h. The high bits of the result are the best.
func mix(h uint32) uint32 {
	h = (h ^ h>>16) * mixFirst
	return (h ^ h>>13) * mixSecond
}

func unpackBlock(values, addends []float32, packed []byte) {
	scale := math.Float32frombits(binary.LittleEndian.Uint32(packed))
	for i, code := range raw.As[int8](packed[scaleBytes:])[:len(values)] {
		x := float32(float32(code) * scale) // the conversion forbids a fused multiply-add
		if addends != nil {
			x += addends[i]
		}
		if code == nanCode || x != x {
			x = float32(quietNaN)
		}
		values[i] = x
	}
}
