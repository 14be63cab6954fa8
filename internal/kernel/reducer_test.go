package kernel

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

func allVariants() []variant {
	var all []variant
	for op := range NumOps {
		for t := range NumTypes {
			if op.Check(t) != nil {
				continue
			}
			all = append(all, variant{op, t, t})
			if t.IsHalf() {
				all = append(all, variant{op, t, Float32}, variant{op, Float32, t})
			}
		}
	}
	return all
}

// awkward fills a buffer at an odd address with random bits, of which many
// 16-bit words are those that make zeros, infinities, NaNs, subnormals and ties.
func awkward(random *rand.Rand, size int) []byte {
	edges := []uint16{0, 0, 0, 1, 0x8000, 0x7F80, 0xFF80, 0x7C00, 0xFC00, 0x7FF0, 0xFFF0, 0xFFFF, 0x3F80, 0x3C00, 0x7BFF}
	b := make([]byte, size+3)
	for i := 1; i+1 < len(b); i += 2 {
		word := uint16(random.Uint32())
		if random.IntN(2) == 0 {
			word = edges[random.IntN(len(edges))]
		}
		b[i], b[i+1] = byte(word), byte(word>>8)
	}
	return b[1 : 1+size]
}

func TestVectorKernelsMatchPureGo(t *testing.T) {
	pureGo := new(kernelTable)
	for _, set := range available {
		t.Run(set.name, func(t *testing.T) {
			random, table := rand.New(rand.NewPCG(1, 2)), set.table()
			for _, v := range allVariants() {
				for _, count := range slices.Repeat([]int{0, 1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 255, 256, 257, 1111}, 4) {
					srcs := make([][]byte, 1+random.IntN(5))
					for i := range srcs {
						srcs[i] = awkward(random, count*v.in.Size())
					}
					size := count * v.out.Size()
					want := make([]byte, size)
					reference, kernel := pureGo.reducer(v.op, v.in, v.out, 3), table.reducer(v.op, v.in, v.out, 3)
					reference.Apply([][]byte{want}, srcs)

					fenced := bytes.Repeat([]byte{0xA5}, size+128)
					dsts := [][]byte{fenced[64 : 64+size]}
					if v.in == v.out && random.IntN(3) > 0 {
						dsts = append(dsts, srcs[len(srcs)-1])
					}
					kernel.Apply(dsts, srcs)
					for _, got := range dsts {
						if !bytes.Equal(got, want) {
							t.Fatalf("%v of %d sources of %d:\n got %x\nwant %x", v, len(srcs), count, got, want)
						}
					}
					if bytes.Count(slices.Concat(fenced[:64], fenced[64+size:]), []byte{0xA5}) != 128 {
						t.Fatalf("%v of %d wrote outside its destination", v, count)
					}
				}
			}
		})
	}
}

func TestEveryReductionHasAVectorKernel(t *testing.T) {
	for _, set := range available[:len(available)-1] {
		table := set.table()
		for _, v := range allVariants() {
			if (v.in == v.out || v.op.Rounds()) && table.reducer(v.op, v.in, v.out, 1).vector.run == nil { // only sums and products are widened
				t.Errorf("%s has none for %v", set.name, v)
			}
		}
	}
}

// One SSE instruction among AVX ones costs a call 110 ns on Zen 3.
func TestTheAVXKernelsHaveNoSSEInstruction(t *testing.T) {
	assembly, err := os.ReadFile("vector_amd64.s")
	vectorInstructions := regexp.MustCompile(`(?m)^\t(\w+) .*\b[XYZ]\d+\b.*`).FindAllSubmatch(assembly, -1)
	if len(vectorInstructions) == 0 {
		t.Fatal("no vector instruction is found", err)
	}
	for _, line := range vectorInstructions {
		if line[1][0] != 'V' {
			t.Errorf("%s", line[0])
		}
	}
}

// expect checks one known result on every instruction set, at lengths that take the vector and scalar paths.
func expect[T any](t *testing.T, op Op, typ Type, want T, inputs ...T) {
	t.Helper()
	for _, set := range available {
		for _, count := range []int{1, 8, 65, 300} {
			var srcs [][]byte
			for _, x := range inputs {
				srcs = append(srcs, raw.Bytes(slices.Repeat([]T{x}, count)))
			}
			got := make([]T, count)
			r := set.table().reducer(op, typ, typ, len(inputs))
			r.Apply([][]byte{raw.Bytes(got)}, srcs)
			if !bytes.Equal(raw.Bytes(got), raw.Bytes(slices.Repeat([]T{want}, count))) {
				t.Errorf("%s: %v of %v %v at length %d = %v, want %v", set.name, op, typ, inputs, count, got[0], want)
			}
		}
	}
}

func TestKnownResults(t *testing.T) {
	nan, negativeZero, inf := float32(quietNaN), float32(math.Copysign(0, -1)), float32(math.Inf(1))
	expect[int16](t, Sum, Int16, -32768, 16384, 16384)
	expect[uint8](t, Prod, Uint8, 144, 20, 20)
	expect[uint32](t, Max, Uint32, 1<<31, 1, 1<<31)
	expect[int64](t, Min, Int64, math.MinInt64, 5, math.MinInt64, -1)
	expect[int32](t, Xor, Int32, 6, 5, 3)
	expect(t, Min, Float32, nan, 1, nan, 3)
	expect(t, Max, Float32, nan, 1, -nan, 3)
	expect(t, Min, Float32, negativeZero, 0, negativeZero, 0)
	expect(t, Max, Float32, 0, negativeZero, 0, negativeZero)
	expect(t, Sum, Float32, negativeZero, negativeZero, negativeZero)
	expect[uint32](t, Sum, Float32, 0x7FC00000, math.Float32bits(inf), math.Float32bits(-inf))
	expect[float32](t, Sum, Float32, 0, 1e8, 1, -1e8) // left to right
	expect(t, Avg, Float64, 7.0/3, 1, 2, 4)
	expect[complex64](t, Prod, Complex64, -5+10i, 1+2i, 3+4i)
	expect(t, Avg, Complex128, 2+3i, 1+2i, 3+4i)

	bf := func(x float32) uint16 { return ToHalf(BFloat16, x) }
	expect(t, Sum, BFloat16, bf(260), bf(256), bf(1), bf(1), bf(1), bf(1)) // 256 if rounded at each step
	large := ToHalf(Float16, 60000)
	expect(t, Avg, Float16, large, large, large) // the sum alone overflows
}

func TestBFloat16RoundsTiesToEven(t *testing.T) {
	for bits, want := range map[uint32]uint16{
		0x3F808000: 0x3F80, 0x3F818000: 0x3F82, 0x3F808001: 0x3F81, 0x7F7FFFFF: 0x7F80, 0xFF800001: 0x7FC0,
	} {
		if got := ToHalf(BFloat16, math.Float32frombits(bits)); got != want {
			t.Errorf("%#x rounds to %#x, want %#x", bits, got, want)
		}
	}
}

func BenchmarkApply(b *testing.B) {
	for _, set := range available {
		for _, v := range []variant{{Sum, Float32, Float32}, {Max, Float32, Float32}, {Sum, BFloat16, BFloat16}} {
			for _, size := range []int{8, 72, 700, 16 << 10, 64 << 20} {
				b.Run(fmt.Sprintf("%s/%v/%v/%d", set.name, v.op, v.in, size), func(b *testing.B) {
					r := set.table().reducer(v.op, v.in, v.out, 1)
					srcs := [][]byte{bytes.Repeat([]byte{0}, size), bytes.Repeat([]byte{0x3C}, size)}
					b.SetBytes(int64(size))
					for b.Loop() {
						r.Apply(srcs[:1], srcs)
					}
				})
			}
		}
	}
}
