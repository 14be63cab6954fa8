// Package oracle makes inputs whose right results are known, and works those
// results out naively. It serves the tests and `hiercoll bench`, and shares no
// arithmetic with the kernels.
//
// Floats are small whole numbers, so their sums are exact in any order. Integers
// use all their bits.
package oracle

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// period is how often an input repeats. It is prime, so that no misplaced chunk or slice goes unseen.
const period = 4099

// contributors bounds the ranks that give a float element anything but the
// identity, so that a bfloat16 holds every partial result.
const contributors = 12

// A Case is one call on Size ranks. Seed chooses the inputs.
type Case struct {
	call.Signature
	Size int
	Seed uint64
	// Tolerance is how far an element of a compressed sum may be from the exact one. See Allow.
	Tolerance float64
}

// A value is one element: an integer's bits, or a float.
type value struct {
	bits  uint64
	float complex128
}

func (c Case) input(rank, index int) value {
	x := c.Seed ^ uint64(rank+1)*0x9E3779B97F4A7C15 ^ uint64(index+1)*0xC2B2AE3D27D4EB4F
	x = (x ^ x>>31) * 0xD6E8FEB86659FD93
	x ^= x >> 29
	quiet := c.Kind.Reduces() && (rank+index)%c.Size >= contributors
	switch {
	case c.Type.IsInteger():
		if c.Op == kernel.Prod {
			x |= 1
		}
		shift := 64 - 8*c.Type.Size()
		if c.Type.IsSigned() {
			return value{bits: uint64(int64(x) << shift >> shift)}
		}
		return value{bits: x << shift >> shift}
	case c.Op == kernel.Prod && quiet:
		return value{float: 1}
	case c.Op == kernel.Prod:
		return value{float: [...]complex128{-1, 1, 2, -2}[x%4]}
	case quiet:
		return value{}
	}
	return value{float: complex(float64(x%17)-8, float64(x>>8%17)-8)}
}

func (c Case) combine(a, b value) value {
	less := a.bits < b.bits || real(a.float) < real(b.float)
	if c.Type.IsSigned() {
		less = int64(a.bits) < int64(b.bits)
	}
	switch c.Op {
	case kernel.Prod:
		return value{a.bits * b.bits, a.float * b.float}
	case kernel.Min, kernel.Max:
		if less == (c.Op == kernel.Min) {
			return a
		}
		return b
	case kernel.And:
		return value{bits: a.bits & b.bits}
	case kernel.Or:
		return value{bits: a.bits | b.bits}
	case kernel.Xor:
		return value{bits: a.bits ^ b.bits}
	}
	return value{a.bits + b.bits, a.float + b.float}
}

// reducedOver gives the elements of the result of the first so many ranks. Of none, they are zero.
func (c Case) reducedOver(ranks int) func(index int) value {
	return func(index int) (result value) {
		if ranks == 0 {
			return result
		}
		result = c.input(0, index)
		for rank := 1; rank < ranks; rank++ {
			result = c.combine(result, c.input(rank, index))
		}
		if c.Op == kernel.Avg {
			result.float = complex(real(result.float)/float64(ranks), imag(result.float)/float64(ranks))
		}
		return result
	}
}

func (c Case) encode(b []byte, v value) []byte {
	order, x := binary.LittleEndian, real(v.float)
	switch c.Type {
	case kernel.Float16:
		return order.AppendUint16(b, float16.Fromfloat32(float32(x)).Bits())
	case kernel.BFloat16:
		fraction, exponent := math.Frexp(x)
		return order.AppendUint16(b, uint16(math.Float32bits(float32(math.Ldexp(math.RoundToEven(fraction*256), exponent-8)))>>16))
	case kernel.Float32:
		return order.AppendUint32(b, math.Float32bits(float32(x)))
	case kernel.Float64:
		return order.AppendUint64(b, math.Float64bits(x))
	case kernel.Complex64:
		return order.AppendUint32(order.AppendUint32(b, math.Float32bits(float32(x))), math.Float32bits(float32(imag(v.float))))
	case kernel.Complex128:
		return order.AppendUint64(order.AppendUint64(b, math.Float64bits(x)), math.Float64bits(imag(v.float)))
	}
	return order.AppendUint64(b, v.bits)[:len(b)+c.Type.Size()]
}
