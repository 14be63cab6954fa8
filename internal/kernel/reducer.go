// Package kernel combines buffers element by element.
//
// A kernel reads any number of sources, folds them from left to right in
// registers and writes the result to any number of destinations, in one pass.
// Half floats are folded as float32 and rounded once. Every NaN that a kernel
// writes is the same quiet NaN, because processors disagree on which payload
// and sign survive. So the vector kernels and the pure-Go ones give the same
// bits on every machine.
//
// A Codec packs floats into fewer bytes, also with the same bits everywhere.
package kernel

//go:generate go run -C gen . -dir ..

// A vectorFunc reduces the first count elements, a multiple of its width.
type vectorFunc func(dsts, srcs [][]byte, count int, divisor float64)

// A scalarFunc reduces the elements from..to.
type scalarFunc func(r *Reducer, dsts, srcs [][]byte, from, to int)

type vectorKernel struct {
	run   vectorFunc
	width int // elements in a step; a power of two
}

type variant struct {
	op      Op
	in, out Type
}

// An instructionSet is the kernels written for one kind of processor.
type instructionSet struct {
	name    string
	kernels map[variant]vectorKernel
	int8    int8Kernels
}

var (
	// available lists the sets that this processor runs, the fastest first.
	available = append(vectorSets(), instructionSet{name: "go"})
	fastest   = available[0].table()
)

type kernelTable [NumOps][NumTypes][NumTypes]vectorKernel

func (s instructionSet) table() *kernelTable {
	table := new(kernelTable)
	for v, k := range s.kernels {
		table[v.op][v.in][v.out] = k
	}
	return table
}

// InstructionSet names the kernels in use: avx512, avx2, neon or go.
func InstructionSet() string { return available[0].name }

// A Reducer applies one operation to buffers of one type.
type Reducer struct {
	// InSize and OutSize are the bytes in an element of a source and of a destination.
	InSize, OutSize int

	lane                variant // what the kernels see: a complex sum is a sum of floats
	copies              bool    // a Meter passes a lone source through unchanged
	inShift             int
	laneShift, outShift uint8 // the logarithms of the sizes in lane
	divisor             float64
	vector              vectorKernel
	scalar              scalarFunc
	shape               shape
}

// New returns the Reducer that folds sources of type in into destinations of
// type out. The types are equal, or are float32 and a half float. Avg sums and
// then divides by divisor; the other operations ignore it.
func New(op Op, in, out Type, divisor int) Reducer { return fastest.reducer(op, in, out, divisor) }

func (t *kernelTable) reducer(op Op, in, out Type, divisor int) Reducer {
	r := Reducer{InSize: in.Size(), OutSize: out.Size(), lane: simplest(variant{op, in, out})}
	if op == Avg && divisor > 1 {
		r.divisor = float64(divisor)
	}
	r.inShift, r.laneShift, r.outShift = log2Size(in), uint8(log2Size(r.lane.in)), uint8(log2Size(r.lane.out))
	r.copies = in == out && r.divisor == 0
	r.vector = t[r.lane.op][r.lane.in][r.lane.out]
	r.scalar = r.lane.scalarKernel()
	return r
}

// simplest maps v to the variant with the same effect on bits that has a kernel.
func simplest(v variant) variant {
	if v.op == Avg {
		v.op = Sum
	}
	switch {
	case v.op.IsBitwise():
		v.in, v.out = Uint8, Uint8
	case v.op == Sum && v.in.IsComplex(), v.op.Rounds() && v.in.IsInteger():
		v.in, v.out = types[v.in].sumsAs, types[v.in].sumsAs
	}
	return v
}

// Apply folds srcs, in order, into each of dsts. All hold the same number of
// elements. A destination may be one of the sources, but may not overlap one in
// any other way.
func (r *Reducer) Apply(dsts, srcs [][]byte) {
	count := len(srcs[0]) >> (r.laneShift & 7)
	done := 0
	if r.vector.run != nil && count >= r.vector.width && len(dsts) > 0 {
		checkLengths(srcs, len(srcs[0]))
		checkLengths(dsts, count<<(r.outShift&7))
		done = count &^ (r.vector.width - 1)
		r.vector.run(dsts, srcs, done, r.divisor)
	}
	if done < count {
		r.scalar(r, dsts, srcs, done, count)
	}
}

// checkLengths stands in for the bounds checks that assembly does not make.
func checkLengths(buffers [][]byte, want int) {
	for _, b := range buffers {
		if len(b) != want {
			panic("kernel: buffers of unequal length")
		}
	}
}
