package hier_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

// noise is floats of many magnitudes, whose sum depends on its order.
func noise(rank, count int) []float32 {
	random, values := rand.New(rand.NewPCG(uint64(rank), 1)), make([]float32, count)
	for i := range values {
		values[i] = float32(math.Ldexp(random.NormFloat64(), random.IntN(12)-6))
	}
	return values
}

// resultOf runs reduce on every rank, and returns its result if all ranks got the same bits.
func resultOf[T hier.Number](t *testing.T, layout string, reduce func(context.Context, *hier.Comm) ([]T, error), opts ...hier.Option) []byte {
	t.Helper()
	var mu sync.Mutex
	var first []byte
	hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
		result, err := reduce(ctx, c)
		mu.Lock()
		defer mu.Unlock()
		if first == nil {
			first = bytes.Clone(raw.Bytes(result))
		}
		if err == nil && !bytes.Equal(first, raw.Bytes(result)) {
			err = errors.New("its bits differ from another rank's")
		}
		return err
	}, opts...)
	return first
}

func TestBitsDependOnNeitherRankNorRunNorAlloc(t *testing.T) {
	for _, layout := range []string{"2", "5", "3,1,2", "5x1", "2x3:cyclic"} {
		for _, count := range []int{7, 1500, 300_000} {
			sum := func(alloc bool) []byte {
				return resultOf(t, layout, func(ctx context.Context, c *hier.Comm) ([]float32, error) {
					values := noise(c.Rank(), count)
					values[1], values[2] = math.Float32frombits(0xFFC00001+uint32(c.Rank())), float32(math.Copysign(0, -1))
					if !alloc {
						return values, hier.Allreduce(ctx, c, values, values, hier.Sum)
					}
					shared, err := hier.Alloc[float32](ctx, c, count)
					copy(shared, values)
					err = errors.Join(err, hier.Allreduce(ctx, c, shared, shared, hier.Sum))
					return slices.Clone(shared), errors.Join(err, hier.Free(shared))
				})
			}
			if first := sum(false); !bytes.Equal(first, sum(false)) || !bytes.Equal(first, sum(true)) {
				t.Errorf("%s, %d elements: two runs differ", layout, count)
			}
		}
	}
}

func TestMinAndMaxKeepNaN(t *testing.T) {
	for _, layout := range ranks.Layouts {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			for _, op := range []hier.Op{hier.Min, hier.Max} {
				for _, count := range []int{1, 65, 100_000} {
					values := slices.Repeat([]float64{[]float64{1, math.NaN(), 3}[c.Rank()%3]}, count)
					if err := hier.Allreduce(ctx, c, values, values, op); err != nil {
						return err
					}
					if i := slices.IndexFunc(values, func(x float64) bool { return !math.IsNaN(x) }); i >= 0 {
						return fmt.Errorf("%v of 1, NaN, 3 is %v", op, values[i])
					}
				}
			}
			return nil
		})
	}
}

func TestIntegerSumsWrap(t *testing.T) {
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		for _, count := range []int{1, 8, 65} {
			values := slices.Repeat([]int16{16384}, count)
			if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil || slices.Max(values) != math.MinInt16 {
				return errors.Join(err, fmt.Errorf("got %v", values))
			}
		}
		return nil
	})
}

// Rounded at every hop, 256 + 1 + 1 + ... stays 256 in bfloat16.
func TestHalfFloatsAccumulateInFloat32(t *testing.T) {
	for _, layout := range []string{"5", "5x1", "1,2,2"} {
		for _, algorithm := range []string{"auto", "ring", "rabenseifner", "reduce-bcast", "linear"} {
			hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
				for _, count := range []int{3, 200_000} {
					values := slices.Repeat([]hier.BFloat16{hier.NewBFloat16([]float32{256, 1, 1, 1, 1}[c.Rank()])}, count)
					if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil {
						return err
					}
					if i := slices.IndexFunc(values, func(x hier.BFloat16) bool { return x.Float32() != 260 }); i >= 0 {
						return fmt.Errorf("%s, %d elements: got %v, not 260", algorithm, count, values[i])
					}
				}
				return nil
			}, hier.WithAlgorithm("allreduce", algorithm))
		}
	}
}

func TestAvgOfFloat16DoesNotOverflowOnTheWay(t *testing.T) {
	for _, layout := range []string{"4", "2x2"} {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			values := slices.Repeat([]hier.Float16{hier.NewFloat16(60000)}, 100_000)
			if err := hier.Allreduce(ctx, c, values, values, hier.Avg); err != nil || values[99_999].Float32() != 60000 {
				return errors.Join(err, fmt.Errorf("got %v", values[99_999]))
			}
			return nil
		})
	}
}

func TestDefinedTypesKeepTheirMeaning(t *testing.T) {
	type celsius float32
	type count uint
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		degrees, counts, ints := []celsius{1.5}, []count{count(c.Rank()) * math.MaxUint}, []int{-c.Rank()}
		err := errors.Join(hier.Allreduce(ctx, c, degrees, degrees, hier.Sum), hier.Allreduce(ctx, c, counts, counts, hier.Max),
			hier.Allreduce(ctx, c, ints, ints, hier.Min))
		if degrees[0] != 3 || counts[0] != math.MaxUint || ints[0] != -1 {
			return fmt.Errorf("got %v, %v and %v", degrees, counts, ints)
		}
		return err
	})
}

func TestHalfFloatConversions(t *testing.T) {
	values := noise(0, 70_001)
	narrow, wide := make([]hier.BFloat16, len(values)+5), make([]float32, len(values))
	if hier.FromFloat32(narrow, values) != len(values) || hier.ToFloat32(wide, narrow) != len(values) {
		t.Fatal("a conversion did not stop at the shorter slice")
	}
	for i, x := range values {
		if narrow[i] != hier.NewBFloat16(x) || wide[i] != narrow[i].Float32() {
			t.Fatalf("%v became %v and then %v", x, narrow[i], wide[i])
		}
	}
	type foreign uint16
	if one, other := hier.AsFloat16([]foreign{0x3C00})[0], hier.AsBFloat16([]foreign{0x3F80})[0]; one.String() != "1" || other.String() != "1" {
		t.Errorf("the bits of 1 read as %v and %v", one, other)
	}
}

// treeSum is the order that reproducible mode promises.
func treeSum(inputs [][]float32, i int) float32 {
	if len(inputs) == 1 {
		return inputs[0][i]
	}
	half := 1
	for 2*half < len(inputs) {
		half *= 2
	}
	return treeSum(inputs[:half], i) + treeSum(inputs[half:], i)
}

// inPieces reduces a vector in calls of many lengths and kinds.
func inPieces[T hier.Number](ctx context.Context, c *hier.Comm, values []T, op hier.Op) error {
	errs := []error{hier.Allreduce(ctx, c, values[:3], values[:3], op), hier.Allreduce(ctx, c, values[3:2000], values[3:2000], op)}
	for _, part := range [][]T{values[2000:2010], values[2010:80_000]} {
		errs = append(errs, hier.Reduce(ctx, c, part, part, op, c.Size()-1), hier.Bcast(ctx, c, part, c.Size()-1))
	}
	rest := values[80_000:]
	for _, block := range []int{2, 12_000} {
		part := rest[:block*c.Size()]
		own := part[c.Rank()*block:][:block]
		errs, rest = append(errs, hier.ReduceScatter(ctx, c, own, part, op), hier.Allgather(ctx, c, part, own)), rest[len(part):]
	}
	return errors.Join(append(errs, hier.Allreduce(ctx, c, rest, rest, op))...)
}

func TestReproducibleSumsFollowOneTree(t *testing.T) {
	const count = 300_000
	for size, layouts := range map[int][]string{6: {"6", "2x3", "6x1", "2x3:cyclic", "4,2"}, 8: {"2x4", "4x2", "3,5"}, 11: {"11", "2,1,1,7"}} {
		floats, halves := make([][]float32, size), make([][]float32, size)
		for rank := range size {
			floats[rank], halves[rank] = noise(rank, count), make([]float32, count)
			for i, x := range floats[rank] {
				halves[rank][i] = hier.NewBFloat16(x).Float32()
			}
		}
		wantSum, wantAvg := make([]float32, count), make([]hier.BFloat16, count)
		for i := range count {
			wantSum[i], wantAvg[i] = treeSum(floats, i), hier.NewBFloat16(treeSum(halves, i)/float32(size))
		}
		for i, layout := range append(layouts, layouts[0]) {
			hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
				whole, cut, narrow := slices.Clone(floats[c.Rank()]), slices.Clone(floats[c.Rank()]), make([]hier.BFloat16, count)
				hier.FromFloat32(narrow, whole)
				err := errors.Join(hier.Allreduce(ctx, c, whole, whole, hier.Sum), inPieces(ctx, c, cut, hier.Sum), inPieces(ctx, c, narrow, hier.Avg))
				if same := []bool{slices.Equal(whole, wantSum), slices.Equal(cut, wantSum), slices.Equal(narrow, wantAvg)}; slices.Contains(same, false) {
					return errors.Join(err, fmt.Errorf("whole, in pieces, and as bfloat16, the tree's bits came out: %v", same))
				}
				return err
			}, hier.WithReproducible(true), hier.WithSharedMemory(i < len(layouts)))
		}
	}
}
