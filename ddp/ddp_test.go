package ddp_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/ddp"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func parameters(value float32, lengths ...int) (params [][]float32) {
	for _, length := range lengths {
		params = append(params, slices.Repeat([]float32{value}, length))
	}
	return params
}

// Rank r has r samples, in two batches, each of which adds param+step to every
// gradient. Parameter 1 is unused on rank 2, and parameter 2 on all.
func step(ctx context.Context, c *hier.Comm, m *ddp.Model, params, number int) error {
	m.ZeroGrad()
	for batch, samples := range []int{c.Rank() / 2, c.Rank() - c.Rank()/2} {
		for _, param := range rand.Perm(params) {
			if param == 2 || param == 1 && c.Rank() == 2 {
				continue
			}
			for i := range m.Grad(param) {
				m.Grad(param)[i] += float32(samples * (param + number))
			}
			if batch == 1 {
				if err := m.Ready(ctx, param); err != nil {
					return err
				}
			}
		}
		if err := hier.Barrier(ctx, c); err != nil { // the program's own calls may come between
			return err
		}
	}
	total, err := m.Finish(ctx, c.Rank())
	if err != nil || total != 6 {
		return errors.Join(err, fmt.Errorf("%d samples", total))
	}
	for param := range params {
		samples := map[int]int{1: 4, 2: 0}[param]
		if param != 1 && param != 2 {
			samples = 6
		}
		want := float32(samples*(param+number)) * (float32(1) / 6)
		if i := slices.IndexFunc(m.Grad(param), func(g float32) bool { return g != want }); i >= 0 {
			return fmt.Errorf("step %d, parameter %d: got %v, want %v", number, param, m.Grad(param)[i], want)
		}
	}
	return nil
}

func TestGradientsAreTheMeanOverAllSamples(t *testing.T) {
	for _, layout := range []string{"4", "3,1"} {
		for _, opts := range [][]ddp.Option{nil, {ddp.WithBucketBytes(1)}, {ddp.WithBucketBytes(4000), ddp.WithBFloat16()}} {
			hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
				params := parameters(float32(c.Rank()+7), 100_000, 10, 900, 0, 3000, 1)
				m, err := ddp.New(ctx, c, params, opts...)
				if err != nil || slices.Max(slices.Concat(params...)) != 7 {
					return errors.Join(err, errors.New("the weights are not rank 0's"))
				}
				for number := range 3 {
					err = errors.Join(err, step(ctx, c, m, len(params), number))
				}
				return errors.Join(err, m.Close(), m.Close())
			})
		}
	}
}

func TestBFloat16HalvesWhatCrossesTheNetwork(t *testing.T) {
	hiertest.Run(t, "2x1", func(ctx context.Context, c *hier.Comm) error {
		params := parameters(0, 100_000)
		m, err := ddp.New(ctx, c, params, ddp.WithBFloat16())
		if err != nil {
			return err
		}
		m.Grad(0)[5] = 1.001
		if _, err = m.Finish(ctx, 1); m.Stats().BytesSaved != 200_000 || m.Grad(0)[5] != 1 {
			t.Errorf("it saved %d bytes, and the mean is %v", m.Stats().BytesSaved, m.Grad(0)[5])
		}
		return errors.Join(err, m.Close())
	})
}

func TestMistakesReachEveryRank(t *testing.T) {
	for want, body := range map[string]ranks.Body{
		"parameter 1: hier: Bcast": func(ctx context.Context, c *hier.Comm) error {
			return ranks.Second(ddp.New(ctx, c, parameters(0, 5, 5+c.Rank())))
		},
		"WithBFloat16 sets HIER_COMPRESS": func(ctx context.Context, c *hier.Comm) error {
			exact, err := c.Dup(ctx, hier.WithReproducible(true))
			if err != nil {
				return err
			}
			defer exact.Close()
			return ranks.Second(ddp.New(ctx, exact, parameters(0, 5), ddp.WithBFloat16()))
		},
		"a bucket of 0 bytes": func(ctx context.Context, c *hier.Comm) error {
			return ranks.Second(ddp.New(ctx, c, parameters(0, 5), ddp.WithBucketBytes(c.Rank())))
		},
		"parameter 0 is ready twice": withModel(func(ctx context.Context, m *ddp.Model) error { return errors.Join(m.Ready(ctx, 0), m.Ready(ctx, 0)) }),
		"there is no parameter 2":    withModel(func(ctx context.Context, m *ddp.Model) error { return m.Ready(ctx, 2) }),
		"-1 is not a number of samples": withModel(func(ctx context.Context, m *ddp.Model) error {
			return ranks.Second(m.Finish(ctx, -1))
		}),
	} {
		errs, _ := hiertest.Errors(t.Context(), "2", body)
		for _, err := range errs {
			testkit.Contains(t, fmt.Sprint(err), want)
		}
	}
}

// withModel makes a mistake on rank 1, while rank 0 takes a step.
func withModel(mistake func(context.Context, *ddp.Model) error) ranks.Body {
	return func(ctx context.Context, c *hier.Comm) error {
		m, err := ddp.New(ctx, c, parameters(0, 5, 5))
		if err != nil {
			return err
		}
		if c.Rank() == 1 {
			err = mistake(ctx, m)
		} else {
			_, err = m.Finish(ctx, 1)
		}
		return errors.Join(err, m.Close())
	}
}

func Example() {
	ctx := context.Background()
	c, _ := hier.Init(ctx)
	defer c.Close()
	weights := []float32{0}
	m, _ := ddp.New(ctx, c, [][]float32{weights})
	for range 50 {
		m.ZeroGrad()
		batch := []float32{2, 4} // this rank's share
		for _, target := range batch {
			m.Grad(0)[0] += weights[0] - target
		}
		_ = m.Ready(ctx, 0)
		_, _ = m.Finish(ctx, len(batch))
		weights[0] -= 0.5 * m.Grad(0)[0]
	}
	fmt.Printf("%.2f %v\n", weights[0], m.Close())
	// Output: 3.00 <nil>
}
