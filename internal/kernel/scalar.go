package kernel

import (
	"math"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// scalarBlock is how many elements the pure-Go kernels fold at a time. It is
// small because the accumulator is cleared on every call, however short.
const scalarBlock = 32

// fewElements is the most that are summed faster one by one. It covers what NEON leaves over.
const fewElements = 7

type integer interface {
	int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
}

type float interface{ float32 | float64 }

var scalarKernels = [NumTypes]scalarFunc{
	Int8: reduceIntegers[int8], Int16: reduceIntegers[int16],
	Int32: reduceIntegers[int32], Int64: reduceIntegers[int64],
	Uint8: reduceIntegers[uint8], Uint16: reduceIntegers[uint16],
	Uint32: reduceIntegers[uint32], Uint64: reduceIntegers[uint64],
	Float16: reduceHalves, BFloat16: reduceHalves,
	Float32: reduceFloats[float32], Float64: reduceFloats[float64],
	Complex64: multiplyComplex[float32], Complex128: multiplyComplex[float64],
}

func (v variant) scalarKernel() scalarFunc {
	if v.out.IsHalf() {
		return reduceHalves
	}
	return scalarKernels[v.in]
}

func reduceIntegers[T integer](r *Reducer, dsts, srcs [][]byte, from, to int) {
	var block [scalarBlock]T
	for ; from < to; from += scalarBlock {
		acc := block[:copy(block[:], raw.As[T](srcs[0])[from:to])]
		for _, src := range srcs[1:] {
			if next := raw.As[T](src)[from:to]; r.lane.op.IsBitwise() {
				foldBits(r.lane.op, acc, next)
			} else {
				fold(r.lane.op, acc, next)
			}
		}
		store(dsts, from, acc)
	}
}

func reduceFloats[T float](r *Reducer, dsts, srcs [][]byte, from, to int) {
	if r.lane.op == Sum && r.divisor == 0 && to-from <= fewElements {
		sumFew[T](dsts, srcs, from, to)
		return
	}
	var block [scalarBlock]T
	for ; from < to; from += scalarBlock {
		acc := block[:copy(block[:], raw.As[T](srcs[0])[from:to])]
		for _, src := range srcs[1:] {
			fold(r.lane.op, acc, raw.As[T](src)[from:to])
		}
		finish(acc, T(r.divisor))
		store(dsts, from, acc)
	}
}

// sumFew serves the commonest call of all, the sum of a loss or two, which blocks would only slow.
func sumFew[T float](dsts, srcs [][]byte, from, to int) {
	for i := from; i < to; i++ {
		sum := raw.As[T](srcs[0])[i]
		for _, src := range srcs[1:] {
			sum += raw.As[T](src)[i]
		}
		if sum != sum {
			sum = T(quietNaN)
		}
		for _, dst := range dsts {
			raw.As[T](dst)[i] = sum
		}
	}
}

func reduceHalves(r *Reducer, dsts, srcs [][]byte, from, to int) {
	var block, widened [scalarBlock]float32
	var narrowed [scalarBlock]uint16
	for ; from < to; from += scalarBlock {
		count := min(scalarBlock, to-from)
		acc := block[:count]
		widen(r.lane.in, acc, srcs[0], from)
		for _, src := range srcs[1:] {
			widen(r.lane.in, widened[:count], src, from)
			fold(r.lane.op, acc, widened[:count])
		}
		finish(acc, float32(r.divisor))
		if r.lane.out == Float32 {
			store(dsts, from, acc)
			continue
		}
		for i, x := range acc {
			narrowed[i] = ToHalf(r.lane.out, x)
		}
		store(dsts, from, narrowed[:count])
	}
}

func widen(t Type, dst []float32, src []byte, from int) {
	if t == Float32 {
		copy(dst, raw.As[float32](src)[from:])
		return
	}
	for i, bits := range raw.As[uint16](src)[from:][:len(dst)] {
		dst[i] = FromHalf(t, bits)
	}
}

func multiplyComplex[T float](_ *Reducer, dsts, srcs [][]byte, from, to int) {
	for i := 2 * from; i < 2*to; i += 2 {
		acc := [2]T(raw.As[T](srcs[0])[i:])
		for _, src := range srcs[1:] {
			next := [2]T(raw.As[T](src)[i:])
			// The conversions forbid fused multiply-adds, which only some processors have.
			acc = [2]T{T(acc[0]*next[0]) - T(acc[1]*next[1]), T(acc[0]*next[1]) + T(acc[1]*next[0])} //nolint:unconvert // see above
		}
		finish(acc[:], 0)
		store(dsts, i, acc[:])
	}
}

func fold[T integer | float](op Op, acc, next []T) {
	next = next[:len(acc)]
	switch op {
	case Sum:
		for i, x := range next {
			acc[i] += x
		}
	case Prod:
		for i, x := range next {
			acc[i] *= x
		}
	case Min:
		for i, x := range next {
			acc[i] = min(acc[i], x)
		}
	case Max:
		for i, x := range next {
			acc[i] = max(acc[i], x)
		}
	}
}

func foldBits[T integer](op Op, acc, next []T) {
	next = next[:len(acc)]
	switch op {
	case And:
		for i, x := range next {
			acc[i] &= x
		}
	case Or:
		for i, x := range next {
			acc[i] |= x
		}
	case Xor:
		for i, x := range next {
			acc[i] ^= x
		}
	}
}

// quietNaN becomes 0x7FC00000 as a float32.
var quietNaN = math.Float64frombits(0x7FF8 << 48)

func finish[T float](acc []T, divisor T) {
	for i, x := range acc {
		if divisor != 0 {
			x /= divisor
		}
		if x != x {
			x = T(quietNaN)
		}
		acc[i] = x
	}
}

func store[T any](dsts [][]byte, from int, values []T) {
	for _, dst := range dsts {
		copy(raw.As[T](dst)[from:][:len(values)], values)
	}
}
