package hier

import (
	"strconv"

	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Float16 is an IEEE 754 half-precision float.
type Float16 struct{ f16 uint16 }

// BFloat16 is the upper half of a float32.
type BFloat16 struct{ bf16 uint16 }

// NewFloat16 rounds x to the nearest Float16, ties to even.
func NewFloat16(x float32) Float16 { return Float16{kernel.ToHalf(kernel.Float16, x)} }

// NewBFloat16 rounds x to the nearest BFloat16, ties to even.
func NewBFloat16(x float32) BFloat16 { return BFloat16{kernel.ToHalf(kernel.BFloat16, x)} }

// Float32 returns the value of h, exactly.
func (h Float16) Float32() float32 { return kernel.FromHalf(kernel.Float16, h.f16) }

// Float32 returns the value of h, exactly.
func (h BFloat16) Float32() float32 { return kernel.FromHalf(kernel.BFloat16, h.bf16) }

func (h Float16) String() string  { return strconv.FormatFloat(float64(h.Float32()), 'g', -1, 32) }
func (h BFloat16) String() string { return strconv.FormatFloat(float64(h.Float32()), 'g', -1, 32) }

// AsFloat16 views another library's half floats as Float16. It copies nothing.
func AsFloat16[T ~uint16](bits []T) []Float16 { return raw.As[Float16](raw.Bytes(bits)) }

// AsBFloat16 views another library's half floats as BFloat16. It copies nothing.
func AsBFloat16[T ~uint16](bits []T) []BFloat16 { return raw.As[BFloat16](raw.Bytes(bits)) }

// FromFloat32 rounds src into dst. Like copy, it stops at the end of the shorter
// and returns the number of elements.
func FromFloat32[T Float16 | BFloat16](dst []T, src []float32) int { return convert(dst, src) }

// ToFloat32 widens src into dst. Like copy, it stops at the end of the shorter
// and returns the number of elements.
func ToFloat32[T Float16 | BFloat16](dst []float32, src []T) int { return convert(dst, src) }

func convert[To, From Number](dst []To, src []From) int {
	// Assembly cannot be preempted, so one kernel call must be short.
	const step = 64 << 10
	count, converter := min(len(dst), len(src)), kernel.New(kernel.Sum, typeOf[From](), typeOf[To](), 1)
	buffers := make([][]byte, 2)
	for at := 0; at < count; at += step {
		end := min(count, at+step)
		buffers[0], buffers[1] = raw.Bytes(dst[at:end]), raw.Bytes(src[at:end])
		converter.Apply(buffers[:1], buffers[1:])
	}
	return count
}
