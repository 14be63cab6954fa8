package kernel

import (
	"math"

	"github.com/x448/float16"
)

// FromHalf returns the value of a half float of type t. It is exact.
func FromHalf(t Type, bits uint16) float32 {
	if t == Float16 {
		return float16.Frombits(bits).Float32()
	}
	return math.Float32frombits(uint32(bits) << 16)
}

// ToHalf rounds x to the nearest half float of type t, ties to even.
func ToHalf(t Type, x float32) uint16 {
	if x != x {
		x = float32(quietNaN)
	}
	if t == Float16 {
		return float16.Fromfloat32(x).Bits()
	}
	bits := math.Float32bits(x)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}
