package oracle

import (
	"bytes"
	"math"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Lengths returns the bytes in a rank's output and input.
func (c Case) Lengths() (dst, src int) { return c.Signature.Lengths(c.Size) }

// pattern is one period of a sequence, from its element first on, or less if that fills length bytes.
func (c Case) pattern(first, length int, element func(index int) value) []byte {
	count := min(period, c.Type.Count(length))
	b := make([]byte, 0, count*c.Type.Size()+8)
	for i := range count {
		b = c.encode(b, element((first+i)%period))
	}
	return b
}

// Filler returns a fast function that writes a rank's input.
func (c Case) Filler(rank int) func(src []byte) {
	_, length := c.Lengths()
	pattern := c.pattern(0, length, func(index int) value { return c.input(rank, index) })
	return func(src []byte) {
		for len(src) > 0 {
			src = src[copy(src, pattern):]
		}
	}
}

// Wrong counts the elements of a rank's output that are not as they should be.
func (c Case) Wrong(rank int, dst []byte) (wrong int) {
	from := func(sender int, block []byte) int {
		first := 0
		if c.Kind.Receivers() == call.Owner {
			first = rank * int(c.Count)
		}
		return c.differences(block, c.pattern(first, len(block), func(index int) value { return c.input(sender, index) }))
	}
	if c.Kind.Receivers() == call.Root && rank != int(c.Root) {
		return 0
	}
	switch c.Kind {
	case call.Bcast, call.Scatter, call.Multicast:
		return from(int(c.Root), dst)
	case call.PingPong, call.SendRecv:
		sender, _ := c.Neighbours(rank, c.Size)
		return from(sender, dst)
	case call.Scan:
		return c.differences(dst, c.pattern(0, len(dst), c.reducedOver(rank+1)))
	case call.Exscan:
		return c.differences(dst, c.pattern(0, len(dst), c.reducedOver(rank)))
	case call.Allgather, call.Gather, call.Alltoall:
		for sender := range c.Size {
			wrong += from(sender, dst[sender*len(dst)/c.Size:][:len(dst)/c.Size])
		}
		return wrong
	case call.ReduceScatter:
		return c.differences(dst, c.pattern(rank*int(c.Count), len(dst), c.reducedOver(c.Size)))
	}
	return c.differences(dst, c.pattern(0, len(dst), c.reducedOver(c.Size)))
}

func (c Case) differences(got, pattern []byte) (count int) {
	for size := c.Type.Size(); len(got) > 0; {
		part := got[:min(len(got), len(pattern))]
		got = got[len(part):]
		if bytes.Equal(part, pattern[:len(part)]) {
			continue
		}
		for at := 0; at < len(part); at += size {
			if !c.equal(part[at:at+size], pattern[at:at+size]) {
				count++
			}
		}
	}
	return count
}

// equal lets the sign of a complex product's zero part differ, since the order of the factors decides it.
func (c Case) equal(a, b []byte) bool {
	if c.Tolerance > 0 {
		return math.Abs(c.float(a)-c.float(b)) <= c.Tolerance
	}
	switch c.Type {
	case kernel.Complex64:
		return raw.As[complex64](a)[0] == raw.As[complex64](b)[0]
	case kernel.Complex128:
		return raw.As[complex128](a)[0] == raw.As[complex128](b)[0]
	}
	return bytes.Equal(a, b)
}

// Allow sets Tolerance to the stated bound, for a sum that a codec rounds so many times.
func (c *Case) Allow(codec string, roundings int) {
	const largestInput = 8
	largest := float64(largestInput * c.Size)
	if c.Op == kernel.Avg {
		largest = largestInput
	}
	c.Tolerance = float64(roundings) * new(kernel.NewCodec(codec, kernel.Float32)).Error(largest)
	if c.Type.IsHalf() { // the result is rounded to its type too
		c.Tolerance += largest / 256
	}
}

func (c Case) float(element []byte) float64 {
	switch c.Type {
	case kernel.Float32:
		return float64(raw.As[float32](element)[0])
	case kernel.Float64:
		return raw.As[float64](element)[0]
	}
	return float64(kernel.FromHalf(c.Type, raw.As[uint16](element)[0]))
}
