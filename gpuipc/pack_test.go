package gpuipc_test

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
)

// packAndUnpack compares random patterns with loops on the host.
func packAndUnpack[T hier.Number](ctx context.Context, r *rank, value func(int) T) error {
	const size = 4000
	random, values := rand.New(rand.NewPCG(4, 5)), make([]T, size)
	for i := range values {
		values[i] = value(i)
	}
	source, err := filled(ctx, r, values...)
	for round := 0; err == nil && round < 24; round++ {
		unit := 1 << random.IntN(5)
		blocks, length, skew := random.IntN(30), unit*random.IntN(4), unit*random.IntN(2)
		stride := length + unit*random.IntN(3)
		pattern, starts := gpuipc.Strided(blocks, length, stride), make([]int, blocks)
		for i := range starts {
			starts[i] = i * stride
		}
		if round%2 == 1 {
			random.Shuffle(blocks, func(i, j int) { starts[i], starts[j] = starts[j], starts[i] })
			if pattern, err = gpuipc.Indexed(ctx, r.Comm, starts, length); err != nil {
				return err
			}
		}
		var wantPacked []T
		wantSpread := make([]T, size)
		for _, start := range starts {
			wantPacked = append(wantPacked, values[skew+start:][:length]...)
			copy(wantSpread[skew+start:], values[skew+start:][:length])
		}
		packed, packedErr := gpuipc.Alloc[T](ctx, r.Comm, blocks*length)
		spread, spreadErr := gpuipc.Alloc[T](ctx, r.Comm, size)
		err = cmp.Or(packedErr, spreadErr, gpuipc.Pack(r.Comm, packed, source.Slice(skew, size), pattern, r.stream),
			gpuipc.Unpack(r.Comm, spread.Slice(skew, size), packed, pattern, r.stream),
			holds(ctx, r, packed, wantPacked...), holds(ctx, r, spread, wantSpread...),
			pattern.Free(), gpuipc.Free(ctx, r.Comm, packed), gpuipc.Free(ctx, r.Comm, spread))
	}
	return err
}

func refuseBadPatterns(ctx context.Context, r *rank) error {
	b, err := filled(ctx, r, slices.Repeat([]float32{1, 2, 3}, 8)...)
	repeated, repeatedErr := gpuipc.Indexed(ctx, r.Comm, []int{2, 0, 2, 2}, 1)
	beyond, beyondErr := gpuipc.Indexed(ctx, r.Comm, []int{0, 1, 2, 12}, 1)
	_, negative := gpuipc.Indexed(ctx, r.Comm, []int{0, -1}, 1)
	packed, matrix := b.Slice(12, 16), b.Slice(0, 12)
	refused := func(p *gpuipc.Pattern, says string) error {
		return expect(gpuipc.Unpack(r.Comm, matrix, packed, p, r.stream), hier.ErrInvalid, -1, says)
	}
	return cmp.Or(err, repeatedErr, beyondErr, expect(negative, hier.ErrInvalid, -1, "negative"),
		refused(nil, "nil"), refused(gpuipc.Strided(4, 1, -1), "negative"), refused(gpuipc.Strided(3, 1, 3), "has 4 elements"),
		refused(gpuipc.Strided(4, 1, 4), "reaches past"), refused(gpuipc.Strided(4, 1, math.MaxInt), "reaches past"),
		refused(beyond, "reaches past"), refused(gpuipc.Strided(2, 2, 1), "blocks overlap"), refused(repeated, "blocks overlap"),
		expect(gpuipc.Pack(r.Comm, packed, b, repeated, r.stream), hier.ErrInvalid, -1, "dst and src overlap"),
		gpuipc.Pack(r.Comm, packed, matrix, repeated, r.stream), holds(ctx, r, packed, 3, 1, 3, 3),
		repeated.Free(), repeated.Free(), refused(repeated, "freed"),
		gpuipc.Bcast(ctx, r.Comm, b, 0, r.stream)) // none of that broke the communicator
}

var patterns = register("patterns", func(ctx context.Context, r *rank) error {
	return cmp.Or(packAndUnpack(ctx, r, func(i int) uint8 { return uint8(i%251 + 1) }),
		packAndUnpack(ctx, r, func(i int) float32 { return float32(i + 1) }),
		packAndUnpack(ctx, r, func(i int) complex128 { return complex(float64(i), 1) }), refuseBadPatterns(ctx, r))
})

func TestPackAndUnpack(t *testing.T) { run(t, "1", nil, patterns...) }
