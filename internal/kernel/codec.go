package kernel

import "github.com/hiercoll/hiercoll/internal/sys/raw"

// codecStep is how many values go through a Codec's scratch at a time. It is
// whole int8 blocks, and leaves most of the L1 cache to the buffers.
const codecStep = 8 * int8Block

var (
	toBFloat16   = New(Sum, Float32, BFloat16, 1)
	fromBFloat16 = New(Sum, BFloat16, Float32, 1)
	sumFloat32   = New(Sum, Float32, Float32, 1)
)

// A Codec packs floats into fewer bytes, for the network. The zero Codec is none.
// One goroutine uses it at a time, and copies of it share nothing.
//
// Float64 values are rounded to float32 first. With bf16, a value too large for
// the format becomes an infinity. With int8, every infinity becomes NaN.
type Codec struct {
	Name   string
	typ    Type
	isInt8 bool
	int8   int8Kernels

	// On the stack these would escape through a Reducer, and be allocated in every call.
	lists   [3][]byte
	scratch [codecStep]float32
}

// NewCodec returns the Codec of a name, bf16 or int8, for values of type Float32 or Float64.
func NewCodec(name string, t Type) Codec {
	if name != "bf16" && name != "int8" || t != Float32 && t != Float64 {
		panic("kernel: no codec " + name + " for " + t.String())
	}
	return Codec{Name: name, typ: t, isInt8: name == "int8", int8: available[0].int8}
}

// PackedBytes is the length of count values, once packed.
func (c *Codec) PackedBytes(count int) int {
	if c.isInt8 {
		return int8Bytes(count)
	}
	return 2 * count
}

// Error is the most that one rounding changes a value, where largest bounds the
// magnitudes in its block. It does not cover values that overflow.
func (c *Codec) Error(largest float64) float64 {
	if c.isInt8 {
		return max(largest, int8Floor) / maxCode * (1 + 0x1p-14) // one step, and the float32 roundings around it
	}
	return max(largest*0x1p-8, 0x1p-133) // subnormals are evenly spaced
}

// Pack rounds values into packed. Callers whose errors should be independent give different salts.
func (c *Codec) Pack(packed, values []byte, salt uint32) {
	count := c.checkedCount(values, packed)
	seed := mix(salt) // or salts a stride apart would give the same dithers, one element apart
	if c.typ == Float32 {
		c.pack(packed, values, seed)
		return
	}
	for from := 0; from < count; from += codecStep {
		wide := raw.As[float64](values)[from:min(from+codecStep, count)]
		narrow := c.scratch[:len(wide)]
		for i, x := range wide {
			narrow[i] = float32(x)
		}
		c.pack(packed[c.PackedBytes(from):], raw.Bytes(narrow), seed+uint32(from)*ditherStride)
	}
}

// Unpack sets values to what is packed, plus addends unless those are nil. Addends may be values.
func (c *Codec) Unpack(values, addends, packed []byte) {
	count := c.checkedCount(values, packed)
	if addends != nil && len(addends) != len(values) {
		panic("kernel: buffers of unequal length")
	}
	switch {
	case c.typ == Float32 && c.isInt8:
		c.int8.unpack(values, addends, packed)
		return
	case c.typ == Float32 && addends == nil:
		c.unpack(values, packed)
		return
	}
	for from := 0; from < count; from += codecStep {
		to := min(from+codecStep, count)
		narrow := c.scratch[:to-from]
		c.unpack(raw.Bytes(narrow), packed[c.PackedBytes(from):])
		switch {
		case c.typ == Float32:
			c.apply(&sumFloat32, values[4*from:4*to], addends[4*from:4*to], raw.Bytes(narrow))
		case addends == nil:
			widenFloats(raw.As[float64](values)[from:to], narrow)
		default:
			addWidened(raw.As[float64](values)[from:to], raw.As[float64](addends)[from:to], narrow)
		}
	}
}

// checkedCount counts values, and stands in for the bounds checks that assembly does not make.
func (c *Codec) checkedCount(values, packed []byte) int {
	count := c.typ.Count(len(values))
	if count*c.typ.Size() != len(values) || len(packed) < c.PackedBytes(count) {
		panic("kernel: the values do not fit their packed buffer")
	}
	return count
}

func (c *Codec) pack(packed, floats []byte, seed uint32) {
	if c.isInt8 {
		c.int8.pack(packed, floats, seed)
	} else {
		c.apply(&toBFloat16, packed[:len(floats)/2], floats)
	}
}

func (c *Codec) unpack(floats, packed []byte) {
	if c.isInt8 {
		c.int8.unpack(floats, nil, packed)
	} else {
		c.apply(&fromBFloat16, floats, packed[:len(floats)/2])
	}
}

func (c *Codec) apply(r *Reducer, dst []byte, srcs ...[]byte) {
	c.lists[0] = dst
	copy(c.lists[1:], srcs)
	r.Apply(c.lists[:1], c.lists[1:1+len(srcs)])
	clear(c.lists[:]) // so that the caller's buffers can be collected
}

func widenFloats(dst []float64, src []float32) {
	dst = dst[:len(src)]
	for i, x := range src {
		dst[i] = canonical(float64(x))
	}
}

func addWidened(dst, addends []float64, src []float32) {
	dst, addends = dst[:len(src)], addends[:len(src)]
	for i, x := range src {
		dst[i] = canonical(addends[i] + float64(x))
	}
}

func canonical[T float](x T) T {
	if x != x {
		return T(quietNaN)
	}
	return x
}
