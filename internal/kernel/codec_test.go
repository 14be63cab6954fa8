package kernel

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// allCodecs has int8 on every instruction set. The Reducers' tests cover the sets under bf16.
func allCodecs(yield func(string, *Codec) bool) {
	for _, typ := range []Type{Float32, Float64} {
		half := NewCodec("bf16", typ)
		if !yield(fmt.Sprint("bf16/", typ), &half) {
			return
		}
		for _, set := range available {
			c := NewCodec("int8", typ)
			if c.int8 = set.int8; !yield(fmt.Sprintf("int8/%v/%s", typ, set.name), &c) {
				return
			}
		}
	}
}

func eachCodec(t *testing.T, test func(*testing.T, *Codec)) {
	for name, c := range allCodecs {
		t.Run(name, func(t *testing.T) { test(t, c) })
	}
}

// codecCounts has every length of tail, with and without a block before it, and the edges of the scratch.
func codecCounts() []int {
	counts := []int{codecStep - 1, codecStep, codecStep + 1, 3*codecStep + 200}
	for count := range 2*int8Block + 2 {
		counts = append(counts, count)
	}
	return counts
}

func encode(t Type, values []float64) []byte {
	if t == Float64 {
		return raw.Bytes(slices.Clone(values))
	}
	narrow := make([]float32, len(values))
	for i, x := range values {
		narrow[i] = float32(x)
	}
	return raw.Bytes(narrow)
}

func decode(t Type, values []byte) []float64 {
	if t == Float64 {
		return slices.Clone(raw.As[float64](values))
	}
	wide := make([]float64, len(values)/4)
	for i, x := range raw.As[float32](values) {
		wide[i] = float64(x)
	}
	return wide
}

func roundTrip(c *Codec, values []float64, salt uint32) []float64 {
	buffer, packed := encode(c.typ, values), make([]byte, c.PackedBytes(len(values)))
	c.Pack(packed, buffer, salt)
	c.Unpack(buffer, nil, packed)
	return decode(c.typ, buffer)
}

func roundingErrors(c *Codec, values []float64, salt uint32) []float64 {
	errors := roundTrip(c, values, salt)
	for i, x := range decode(c.typ, encode(c.typ, values)) {
		errors[i] -= x
	}
	return errors
}

func normals(random *rand.Rand, count int) []float64 {
	values := make([]float64, count)
	for i := range values {
		values[i] = random.NormFloat64()
	}
	return values
}

// varied gives each block its own size, from below the subnormals to 2^127.
func varied(random *rand.Rand, count int) []float64 {
	values := make([]float64, count)
	for block := range slices.Chunk(values, int8Block) {
		size := math.Ldexp(1+random.Float64(), random.IntN(280)-153)
		for i := range block {
			block[i] = size * (2*random.Float64() - 1)
		}
	}
	return values
}

func withSpecials(random *rand.Rand, values []float64) []float64 {
	specials := []float64{
		0, math.Copysign(0, -1), math.Inf(1), math.Inf(-1), math.NaN(), -math.NaN(), 1e300,
		math.MaxFloat32, -math.MaxFloat32, math.SmallestNonzeroFloat32, int8Floor,
	}
	for range len(values) / 32 {
		values[random.IntN(len(values))] = specials[random.IntN(len(specials))]
	}
	return values
}

func dot(a, b []float64) (sum float64) {
	for i, x := range a {
		sum += x * b[i]
	}
	return sum
}

// naivePack and naiveUnpack work on whole buffers, with no vector kernel and no scratch.
func naivePack(c *Codec, values []byte, salt uint32) []byte {
	floats, packed := encode(Float32, decode(c.typ, values)), make([]byte, c.PackedBytes(c.typ.Count(len(values))))
	if c.isInt8 {
		int8Kernels{}.pack(packed, floats, mix(salt))
		return packed
	}
	for i, x := range raw.As[float32](floats) {
		raw.As[uint16](packed)[i] = ToHalf(BFloat16, x)
	}
	return packed
}

func naiveUnpack(c *Codec, count int, addends, packed []byte) []byte {
	values, terms := make([]float64, count), decode(c.typ, addends)
	for i := range values {
		if !c.isInt8 {
			values[i] = float64(FromHalf(BFloat16, raw.As[uint16](packed)[i]))
		} else if block := packed[i/128*132:]; block[4+i%128] == 0x80 {
			values[i] = quietNaN
		} else {
			values[i] = float64(raw.As[float32](block)[0] * float32(int8(block[4+i%128])))
		}
		if addends != nil {
			values[i] += terms[i] // rounding this again to float32 gives the float32 sum
		}
		values[i] = canonical(values[i])
	}
	return encode(c.typ, values)
}

func TestCodecsMatchPureGo(t *testing.T) {
	eachCodec(t, func(t *testing.T, c *Codec) {
		random := rand.New(rand.NewPCG(5, 6))
		for _, count := range codecCounts() {
			size, length := count*c.typ.Size(), c.PackedBytes(count)
			for _, values := range [][]byte{
				awkward(random, size), encode(c.typ, varied(random, count)), encode(c.typ, withSpecials(random, varied(random, count))),
			} {
				salt, offset := random.Uint32(), random.IntN(8)
				got := bytes.Repeat([]byte{0xA5}, offset+length+64)
				want, packed := slices.Clone(got), got[offset:][:length]
				copy(want[offset:], naivePack(c, values, salt))
				if c.Pack(got[offset:], values, salt); !bytes.Equal(got, want) {
					t.Fatalf("packing %d:\n got %x\nwant %x", count, got, want)
				}
				for _, packed := range [][]byte{packed, awkward(random, length)} {
					out := awkward(random, size)
					for i, addends := range [][]byte{out, nil, values} {
						want := naiveUnpack(c, count, addends, packed)
						if c.Unpack(out, addends, packed); !bytes.Equal(out, want) {
							t.Fatalf("unpacking %d with addends %d:\n got %x\nwant %x", count, i, out, want)
						}
					}
				}
			}
		}
	})
}

// Ranks on different processors must agree, and no other test compares across them.
func TestPackedBytesAreTheSameOnEveryMachine(t *testing.T) {
	values := make([]float64, 3000)
	for i := range values {
		values[i] = float64(i*i%2001-1000) / float64(7+i/100)
	}
	eachCodec(t, func(t *testing.T, c *Codec) {
		packed := make([]byte, c.PackedBytes(len(values)))
		c.Pack(packed, encode(c.typ, values), 42)
		if got, want := crc32.ChecksumIEEE(packed), map[string]uint32{"bf16": 0x1A5AFB97, "int8": 0x26582B50}[c.Name]; got != want {
			t.Errorf("the checksum is %#x, want %#x", got, want)
		}
	})
}

func TestErrorBoundsOneRounding(t *testing.T) {
	eachCodec(t, func(t *testing.T, c *Codec) {
		values := varied(rand.New(rand.NewPCG(7, 8)), 2000*int8Block)
		got, worst := roundTrip(c, values, 3), 0.0
		for from := 0; from < len(values); from += int8Block {
			block := decode(c.typ, encode(c.typ, values[from:][:int8Block]))
			bound := c.Error(max(slices.Max(block), -slices.Min(block)))
			for i, x := range block {
				worst = max(worst, math.Abs(got[from+i]-x)/bound)
			}
		}
		if worst < 0.9 || worst > 1 || math.IsNaN(worst) {
			t.Errorf("the worst error is %v of the bound", worst)
		}
	})
}

// Lower exponents round as the second highest does, so this covers every block.
func TestNoFiniteValuePassesTheLargestCode(t *testing.T) {
	for bits := uint32(infinityBits - 2<<23); bits < infinityBits; bits++ {
		largest := math.Float32frombits(bits)
		if scale, inverse := blockScale(largest); fixedPoint(largest, inverse) > maxCode<<ditherBits || maxCode*scale > math.MaxFloat32 {
			t.Fatalf("%v overflows at the scale %v", largest, scale)
		}
	}
}

func TestInt8KeepsTheLargestFloatFinite(t *testing.T) {
	eachCodec(t, func(t *testing.T, c *Codec) {
		values := slices.Repeat([]float64{math.MaxFloat32, -math.MaxFloat32}, 1<<17+1)
		for i, x := range roundTrip(c, values, 0) {
			if c.isInt8 && !(math.Abs(x-values[i]) <= c.Error(math.MaxFloat32)) || x*values[i] <= 0 {
				t.Fatalf("%v has become %v", values[i], x)
			}
		}
	})
}

func TestZerosAndNonFiniteValuesAffectOnlyThemselves(t *testing.T) {
	eachCodec(t, func(t *testing.T, c *Codec) {
		for _, special := range []float64{0, math.Inf(1), math.Inf(-1), math.NaN()} {
			values, want := normals(rand.New(rand.NewPCG(9, 10)), 3*int8Block+50), canonical(special)
			if c.isInt8 && special != 0 {
				want = quietNaN
			}
			isSpecial := func(i int) bool { return i%7 == 0 || i/int8Block == 1 }
			roundWith := func(x float64) []float64 {
				for i := range values {
					if isSpecial(i) {
						values[i] = x
					}
				}
				return roundTrip(c, values, 1)
			}
			plain := roundWith(0)
			for i, x := range roundWith(special) {
				if isSpecial(i) {
					plain[i] = want
				}
				if math.Float64bits(x) != math.Float64bits(plain[i]) {
					t.Fatalf("with %v, element %d is %v, want %v", special, i, x, plain[i])
				}
			}
		}
	})
}

// The statistical limits are five standard deviations.
const samples = 1 << 17

func TestRoundingNormalValuesIsCloseAndUnbiased(t *testing.T) {
	values, ones := normals(rand.New(rand.NewPCG(11, 12)), samples), slices.Repeat([]float64{1}, samples)
	eachCodec(t, func(t *testing.T, c *Codec) {
		errors := roundingErrors(c, values, 0)
		relative := math.Sqrt(dot(errors, errors) / dot(values, values))
		if t.Logf("relative RMS error: %.5f", relative); !(relative < 0.011) {
			t.Error("that is over 1.1%")
		}
		expectUncorrelated(t, "a constant", errors, ones)
		expectUncorrelated(t, "the values", errors, values)
	})
}

func expectUncorrelated(t *testing.T, what string, errors, other []float64) {
	t.Helper()
	variance := 0.0
	for i, x := range errors {
		variance += x * x * other[i] * other[i]
	}
	if deviations := dot(errors, other) / math.Sqrt(variance); !(math.Abs(deviations) < 5) {
		t.Errorf("the errors correlate with %s by %.1f standard deviations", what, deviations)
	}
}

// besideALargeValue repeats small, with large at the start of each block.
func besideALargeValue(small, large float64) []float64 {
	block := slices.Repeat([]float64{small}, int8Block)
	block[0] = large
	return slices.Repeat(block, samples/int8Block)
}

func TestInt8KeepsTheMeanOfValuesBelowOneStep(t *testing.T) {
	c, ones := NewCodec("int8", Float32), slices.Repeat([]float64{1}, samples)
	for _, small := range []float64{1e-4, -1e-4, 0.003, -0.5 / maxCode} {
		expectUncorrelated(t, fmt.Sprint("the constant ", small), roundingErrors(&c, besideALargeValue(small, 1), 0), ones)
	}
}

func TestInt8ErrorsAreIndependent(t *testing.T) {
	c, constant := NewCodec("int8", Float32), besideALargeValue(0.003, 1)
	for _, values := range [][]float64{constant, normals(rand.New(rand.NewPCG(13, 14)), samples)} {
		errors := roundingErrors(&c, values, 0)
		for _, salt := range []uint32{1, 2, 3, 256, 1 << 16, 1 << 31, ditherStride} {
			other := roundingErrors(&c, values, salt)
			expectUncorrelated(t, fmt.Sprint("those of salt ", salt), errors, other)
			expectUncorrelated(t, fmt.Sprint("the neighbours of salt ", salt), errors[1:], other[:samples-1])
		}
		for _, lag := range []int{1, 2, 8, int8Block, codecStep} {
			expectUncorrelated(t, fmt.Sprint("themselves at lag ", lag), errors[lag:], errors[:samples-lag])
		}
	}
	errors := roundingErrors(&c, constant, 0)
	expectUncorrelated(t, "those under another maximum", errors, roundingErrors(&c, besideALargeValue(0.003, 1+0x1p-23), 0))
	expectUncorrelated(t, "those of a close value", errors, roundingErrors(&c, besideALargeValue(0.003+0x1p-32, 1), 0))
	expectUncorrelated(t, "those of the negated value", errors, roundingErrors(&c, besideALargeValue(-0.003, 1), 0))
}

func TestCodecsDoNotAllocate(t *testing.T) {
	eachCodec(t, func(t *testing.T, c *Codec) {
		const count = 2*codecStep + 77
		values, packed := make([]byte, count*c.typ.Size()), make([]byte, c.PackedBytes(count))
		if allocations := testing.AllocsPerRun(5, func() {
			c.Pack(packed, values, 1)
			c.Unpack(values, nil, packed)
			c.Unpack(values, values, packed)
		}); allocations != 0 {
			t.Errorf("%v allocations", allocations)
		}
	})
}

func TestCodecsRefuseBadArguments(t *testing.T) {
	eachCodec(t, func(t *testing.T, c *Codec) {
		values, packed := make([]byte, int8Block*c.typ.Size()), make([]byte, c.PackedBytes(int8Block))
		for name, call := range map[string]func(){
			"packing into too little": func() { c.Pack(packed[1:], values, 0) },
			"unpacking too little":    func() { c.Unpack(values, nil, packed[1:]) },
			"part of a value":         func() { c.Pack(packed, values[1:], 0) },
			"too few addends":         func() { c.Unpack(values, values[8:], packed) },
			"an unknown name":         func() { NewCodec("int4", c.typ) },
			"an integer type":         func() { NewCodec(c.Name, Int32) },
		} {
			func() {
				defer func() {
					if recover() == nil {
						t.Errorf("%s did not panic", name)
					}
				}()
				call()
			}()
		}
	})
}

// Speeds are in bytes of unpacked values.
func BenchmarkCodec(b *testing.B) {
	const count = 16 << 10
	for name, c := range allCodecs {
		values := encode(c.typ, normals(rand.New(rand.NewPCG(1, 2)), count))
		out, packed := make([]byte, len(values)), make([]byte, c.PackedBytes(count))
		c.Pack(packed, values, 1)
		run := func(what string, call func()) {
			b.Run(name+"/"+what, func(b *testing.B) {
				b.SetBytes(int64(len(values)))
				for b.Loop() {
					call()
				}
			})
		}
		run("pack", func() { c.Pack(packed, values, 1) })
		run("unpack", func() { c.Unpack(out, nil, packed) })
		run("add", func() { c.Unpack(out, values, packed) })
	}
}
