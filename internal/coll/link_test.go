package coll

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
)

func (m *model) setLink(link plan.Link) *model {
	for _, e := range m.engines {
		e.SetLink(link, 1)
	}
	return m
}

// each runs work on every rank at once.
func (m *model) each(work func(rank int, e *Engine) error) error {
	var ranks sync.WaitGroup
	errs := make([]error, len(m.engines))
	for rank, e := range m.engines {
		ranks.Go(func() {
			if errs[rank] = work(rank, e); errs[rank] != nil {
				m.abort()
			}
		})
	}
	ranks.Wait()
	return errors.Join(errs...)
}

// The model's links buffer nothing, so any wrong order of messages is a deadlock.
func TestEveryAlgorithmInBatchesUnderForcedInterleavings(t *testing.T) {
	batched := map[string]bool{}
	for seed := range uint64(400) {
		random := rand.New(rand.NewPCG(seed, 4))
		spec := []string{"1,1", "3x1", "4x1", "5x1", "7x1", "2x2", "3,1", "1,2,3:cyclic"}[random.IntN(8)]
		given := config.Given{config.Chunk: {Text: strconv.Itoa(256 << random.IntN(3))}, config.Small: {Text: []string{"0", "300"}[random.IntN(2)]}}
		kind := call.Kinds(call.Pipelined)[random.IntN(5)]
		if algorithms := inter.Algorithms(kind); seed%4 > 0 {
			given[config.AlgorithmSettings[kind]] = config.Entry{Text: algorithms[1+random.IntN(len(algorithms)-1)].Name}
		}
		m := newModel(t, spec, false, given).setLink(plan.Link{RoundTrip: time.Millisecond, Rate: 100_000 << random.IntN(7)})
		calls := make([]oracle.Case, 3)
		for i := range calls {
			k := oracle.Case{Size: len(m.engines), Seed: random.Uint64()}
			if k.Kind, k.Type = kind, kernel.Int32; kind.Reduces() && random.IntN(3) == 0 {
				k.Type, k.Op = []kernel.Type{kernel.Float32, kernel.BFloat16}[random.IntN(2)], kernel.Avg
			}
			if k.Count = int64(random.IntN(modelBytes>>(3*random.IntN(3))) / 4 / kind.Blocks(k.Size)); kind.Rooted() {
				k.Root = int16(random.IntN(k.Size))
			}
			calls[i] = k
		}
		if err := interleave(m, calls, random, 1<<60); err != nil || m.aborted.Load() {
			t.Fatalf("seed %d, %s: %v", seed, m.name, err)
		}
		if r := &m.engines[0].Last().round; r.Batch > 1 {
			batched[r.algorithm.Name] = true
		}
	}
	if len(batched) != 8 {
		t.Errorf("only these ran in batches: %v", batched)
	}
}

// sumNoise runs a sum of floats whose bits show any change of order, and returns each rank's result.
func sumNoise(t *testing.T, m *model, s call.Signature) [][]byte {
	results := make([][]byte, len(m.engines))
	err := m.each(func(rank int, e *Engine) error {
		dstBytes, srcBytes := s.Lengths(len(m.engines))
		random, src := rand.New(rand.NewPCG(uint64(rank), 5)), make([]byte, srcBytes)
		for i := range s.Type.Count(srcBytes) {
			if x := float32(random.NormFloat64()); s.Type.IsHalf() {
				raw.As[uint16](src)[i] = kernel.ToHalf(s.Type, x)
			} else {
				raw.As[float32](src)[i] = x
			}
		}
		results[rank] = make([]byte, dstBytes)
		return e.Run(s.Args(results[rank], src))
	})
	if err != nil {
		t.Fatalf("%s, %v: %v", m.name, s, err)
	}
	return results
}

func TestTheLinkNeverChangesTheBitsOfASum(t *testing.T) {
	changed := map[[2]string]bool{}
	for _, spec := range []string{"2x1", "3x1", "4x1", "5x1", "7x1", "1,2,1,3,1,1"} {
		near := newModel(t, spec, false, nil)
		far := []*model{
			newModel(t, spec, false, nil).setLink(plan.Link{RoundTrip: time.Millisecond, Rate: 10_000_000}),
			newModel(t, spec, false, nil).setLink(plan.Link{RoundTrip: 50 * time.Millisecond, Rate: 125_000_000}),
		}
		size := len(near.engines)
		for _, kind := range []call.Kind{call.Allreduce, call.Reduce, call.ReduceScatter} {
			for i, length := range []int{400, 9_000, 30_000, 50_000, 100_000, 300_000, 600_000} {
				s := call.Signature{Kind: kind, Type: []kernel.Type{kernel.Float32, kernel.Float32, kernel.BFloat16}[(i+size)%3]}
				if s.Count = int64(s.Type.Count(length) / kind.Blocks(size)); kind.Rooted() {
					s.Root = int16(i % size)
				}
				want, usual := sumNoise(t, near, s), near.engines[0].Last().Algorithm().Name
				for _, m := range far {
					got, used := sumNoise(t, m, s), m.engines[0].Last().Algorithm().Name
					for rank := range got {
						if !bytes.Equal(got[rank], want[rank]) {
							t.Fatalf("%s, %v: on rank %d, %s gave other bits than %s", spec, s, rank, used, usual)
						}
					}
					changed[[2]string{usual, used}] = true
				}
			}
		}
	}
	for _, pair := range [][2]string{
		{"recursive-doubling", "all-pairs"}, {"recursive-doubling", "pairwise"}, {"rabenseifner", "pairwise"},
		{"ring", "pairwise"}, {"ring", "recursive-doubling"}, {"chain", "pairwise"}, {"binomial", "pairwise"},
	} {
		if !changed[pair] {
			t.Errorf("no link changed %s to %s", pair[0], pair[1])
		}
	}
}

func TestChunksThatAreSentEarlyLeaveDstAloneAfterAMismatch(t *testing.T) {
	for _, spec := range []string{"2x1", "2x2", "5x1", "3,1,2"} {
		for _, kind := range call.Kinds(call.Pipelined) {
			for _, link := range []plan.Link{{}, {RoundTrip: 10 * time.Millisecond, Rate: 125_000_000}} {
				m := newModel(t, spec, false, config.Given{config.Small: {Text: "0"}, config.Chunk: {Text: "1k"}}).setLink(link)
				size := len(m.engines)
				err := m.each(func(rank int, e *Engine) error {
					s := call.Signature{Kind: kind, Type: kernel.Int32, Count: 1000}
					if rank == size-1 {
						time.Sleep(2 * time.Millisecond) // the others get as far as they can
						s.Count++
					}
					dstBytes, srcBytes := s.Lengths(size)
					dst, src := make([]byte, dstBytes), bytes.Repeat([]byte{1}, srcBytes)
					if kind == call.Bcast && rank == 0 {
						dst = src
					} else if kind == call.Bcast {
						src = dst
					}
					before := bytes.Clone(dst)
					err := e.Run(s.Args(dst, src))
					if err == nil || !bytes.Equal(dst, before) {
						t.Errorf("%s, %v on rank %d: the error is %v, or dst has changed", spec, kind, rank, err)
					}
					return err
				})
				if err == nil {
					t.Errorf("%s, %v: nobody failed", spec, kind)
				}
			}
		}
	}
}
