package coll

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

func compressing(codec string) config.Given { return config.Given{config.Compress: {Text: codec}} }

func relativeError(got, want []float32) float64 {
	var errors, squares float64
	for i := range want {
		errors, squares = errors+math.Pow(float64(got[i]-want[i]), 2), squares+math.Pow(float64(want[i]), 2)
	}
	return math.Sqrt(errors / squares)
}

func TestCompressedSumsAreCloseAndAlikeOnEveryRankLinkAndTransport(t *testing.T) {
	for codec, limit := range map[string]float64{"bf16": 0.004, "int8": 0.02} {
		for _, spec := range []string{"2x1", "2x2", "3,1,2", "5x1", "18x1"} {
			exact, near := newModel(t, spec, false, nil), newModel(t, spec, false, compressing(codec))
			others := []*model{
				newModel(t, spec, false, compressing(codec)).setLink(plan.Link{RoundTrip: 10 * time.Millisecond, Rate: 125_000_000}),
				newModelOn(t, spec, false, compressing(codec), withInbox(64<<10)),
			}
			size, limit := len(exact.engines), limit
			if size > maxPairwiseNodes {
				limit *= 2
			}
			for _, kind := range []call.Kind{call.Allreduce, call.Reduce, call.ReduceScatter} {
				s := call.Signature{Kind: kind, Type: kernel.Float32, Op: []kernel.Op{kernel.Sum, kernel.Avg}[size%2], Count: int64(700_001 / size / kind.Blocks(size))}
				want, got := sumNoise(t, exact, s), sumNoise(t, near, s)
				if e := relativeError(raw.As[float32](got[0]), raw.As[float32](want[0])); e == 0 || e > limit {
					t.Errorf("%s on %s, %v: the error is %.2g", codec, spec, s, e)
				}
				for _, m := range others {
					for rank, again := range sumNoise(t, m, s) {
						if !bytes.Equal(again, got[rank]) || kind == call.Allreduce && !bytes.Equal(again, got[0]) {
							t.Fatalf("%s on %s, %v: rank %d has other bits", codec, spec, s, rank)
						}
					}
				}
			}
			if share := float64(near.engines[size-1].meter.BytesSent) / float64(exact.engines[size-1].meter.BytesSent); share > map[string]float64{"bf16": 0.51, "int8": 0.27}[codec] {
				t.Errorf("%s on %s sent %.2f of the bytes", codec, spec, share)
			}
		}
	}
}

func TestLayersOfAnyScaleKeepTheirPrecisionAndTheirInfinities(t *testing.T) {
	const layer, infinite, notANumber = 50_001, 77, 123_456
	scales := []float64{1, 1e-6, 1e3, 1e-3}
	m := newModel(t, "3,1,2", false, compressing("int8"))
	inputs, want := make([][]float32, len(m.engines)), make([]float32, layer*len(scales))
	for rank := range inputs {
		random := rand.New(rand.NewPCG(uint64(rank), 6))
		for i := range want {
			inputs[rank] = append(inputs[rank], float32(random.NormFloat64()*scales[i/layer]))
			want[i] += inputs[rank][i]
		}
	}
	inputs[1][infinite], inputs[5][notANumber] = float32(math.Inf(-1)), float32(math.NaN())
	s := call.Signature{Kind: call.Allreduce, Type: kernel.Float32, Count: int64(len(want))}
	if err := m.each(func(rank int, e *Engine) error {
		return e.Run(s.Args(raw.Bytes(inputs[rank]), raw.Bytes(inputs[rank])))
	}); err != nil {
		t.Fatal(err)
	}
	got := inputs[3]
	for _, i := range []int{infinite, notANumber} {
		if x := float64(got[i]); !math.IsNaN(x) && !math.IsInf(x, 0) {
			t.Errorf("element %d is %v", i, x)
		}
		got[i] = want[i]
	}
	for i, scale := range scales {
		from, to := i*layer+128, (i+1)*layer-128 // a block may straddle two layers
		if e := relativeError(got[from:to], want[from:to]); !(e < 0.02) {
			t.Errorf("the layer of scale %g has an error of %.2g", scale, e)
		}
	}
}

func TestOnlyLargeSumsOfFloatsAreCompressed(t *testing.T) {
	in := &newModel(t, "2x2", false, compressing("bf16")).engines[0].inputs
	for s, want := range map[call.Signature]string{
		{Kind: call.Allreduce, Type: kernel.Float32, Count: 16384}:               "bf16",
		{Kind: call.Reduce, Type: kernel.Float64, Op: kernel.Avg, Count: 8192}:   "bf16",
		{Kind: call.ReduceScatter, Type: kernel.Float32, Count: 4096}:            "bf16",
		{Kind: call.Allreduce, Type: kernel.Float32, Count: 16383}:               "",
		{Kind: call.Allreduce, Type: kernel.Float32, Op: kernel.Max, Count: 1e6}: "",
		{Kind: call.Allreduce, Type: kernel.Int32, Count: 1e6}:                   "",
		{Kind: call.Allreduce, Type: kernel.Float16, Count: 1e6}:                 "",
		{Kind: call.Allreduce, Type: kernel.Complex64, Count: 1e6}:               "",
		{Kind: call.Bcast, Type: kernel.Float32, Count: 1e6}:                     "",
		{Kind: call.Allgather, Type: kernel.Float32, Count: 1e6}:                 "",
		{Kind: call.Scan, Type: kernel.Float32, Count: 1e6}:                      "",
	} {
		var p Plan
		if p.Choose(s, s, in); p.Compression() != want {
			t.Errorf("%v has the compression %q", s, p.Compression())
		}
	}
}
