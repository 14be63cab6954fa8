package hier_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

type weight float64

type bin struct {
	Count weight
	sums  [2]struct{ gradient, hessian float64 }
}

func TestStructsAreSummedFieldByField(t *testing.T) {
	hiertest.Run(t, "2,1", func(ctx context.Context, c *hier.Comm) error {
		memory, err := hier.Alloc[float64](ctx, c, 5*3000)
		defer hier.Free(memory) //nolint:errcheck // TestAllocAndFree checks it
		bins, viewErr := hier.AsStructs[bin](memory)
		want := make([]bin, 3000)
		for i := range bins {
			bins[i].Count, bins[i].sums[1].hessian = weight(i), float64(c.Rank())
			want[i].Count, want[i].sums[1].hessian = weight(3*i), 3
		}
		fields, backErr := hier.AsNumbers[float64](bins)
		return errors.Join(err, viewErr, backErr, hier.Allreduce(ctx, c, fields, fields, hier.Sum), ranks.Same("bins", bins, want))
	})
}

func TestStructsOfOtherFieldsAreRefused(t *testing.T) {
	type small uint16
	type half hier.Float16
	for want, err := range map[string]error{
		"bin.Count has type hier_test.weight, not float32": ranks.Second(hier.AsNumbers[float32]([]bin{})),
		".n[0] has type int64":                             ranks.Second(hier.AsNumbers[float64]([]struct{ n [1]int64 }{})),
		".p has type *float64":                             ranks.Second(hier.AsNumbers[float64]([]struct{ p *float64 }{})),
		"hier_test.small, not uint16":                      ranks.Second(hier.AsNumbers[uint16]([]struct{ s small }{})),
		"hier.Float16, not uint16":                         ranks.Second(hier.AsNumbers[uint16]([]struct{ h hier.Float16 }{})),
		"hier.BFloat16, not hier.Float16":                  ranks.Second(hier.AsNumbers[hier.Float16]([]struct{ h hier.BFloat16 }{})),
		"hier_test.half, not uint16":                       ranks.Second(hier.AsNumbers[uint16]([]struct{ h half }{})),
		"is a pointer":                                     ranks.Second(hier.AsNumbers[float64]([]*bin{})),
		"is empty":                                         ranks.Second(hier.AsStructs[struct{}]([]int{1})),
		"a multiple of 5":                                  ranks.Second(hier.AsStructs[bin](make([]float64, 7))),
		"has padding": ranks.Second(hier.AsNumbers[int]([]struct {
			n int
			_ struct{}
		}{})),
	} {
		if testkit.Contains(t, fmt.Sprint(err), want); !errors.Is(err, hier.ErrInvalid) {
			t.Errorf("%v is not ErrInvalid", err)
		}
	}
}

// Each sums 1 MiB on two ranks.
func BenchmarkSumOfStructs(b *testing.B) {
	type pair struct{ gradient, hessian float64 }
	for _, name := range []string{"float64", "AsNumbers", "AllreduceFunc"} {
		b.Run(name, func(b *testing.B) {
			hiertest.Run(b, "2", func(ctx context.Context, c *hier.Comm) (err error) {
				pairs, values := make([]pair, 1<<16), make([]float64, 1<<17)
				for i := 0; i < b.N && err == nil; i++ {
					switch name {
					case "AllreduceFunc":
						err = hier.AllreduceFunc(ctx, c, pairs, pairs, func(a, b pair) pair { return pair{a.gradient + b.gradient, a.hessian + b.hessian} })
					case "AsNumbers":
						values, _ = hier.AsNumbers[float64](pairs)
						fallthrough
					default:
						err = hier.Allreduce(ctx, c, values, values, hier.Sum)
					}
				}
				return err
			})
		})
	}
}
