package coll

import (
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
)

func withInbox(bytes int) func(*transporttest.Network, int) inter.Transport {
	return func(n *transporttest.Network, rank int) inter.Transport { return n.Async(rank, bytes) }
}

func TestEveryAlgorithmLooksAheadUnderForcedInterleavings(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 2))
		spec := []string{"1,1", "3x1", "4x1", "6x1", "11x1", "2x2", "3,1", "1,2,3:cyclic"}[random.IntN(8)]
		given := config.Given{config.Chunk: {Text: strconv.Itoa(256 << random.IntN(5))}, config.Small: {Text: []string{"0", "300"}[random.IntN(2)]}}
		kind := call.Allreduce
		if seed%2 == 0 {
			kind = call.Kinds(call.Pipelined)[random.IntN(5)]
		}
		if algorithms := inter.Algorithms(kind); seed%5 > 0 {
			given[config.AlgorithmSettings[kind]] = config.Entry{Text: algorithms[1+random.IntN(len(algorithms)-1)].Name}
		}
		m := newModelOn(t, spec, false, given, withInbox(128<<random.IntN(8)))
		calls := make([]oracle.Case, 3)
		for i := range calls {
			k := oracle.Case{Size: len(m.engines), Seed: random.Uint64()}
			if k.Kind, k.Type = kind, kernel.Int32; kind.Reduces() && random.IntN(3) == 0 {
				k.Type, k.Op = []kernel.Type{kernel.Float32, kernel.BFloat16}[random.IntN(2)], kernel.Avg
			}
			if k.Count = int64(random.IntN(modelBytes>>(4*random.IntN(3))) / 4 / kind.Blocks(k.Size)); kind.Rooted() {
				k.Root = int16(random.IntN(k.Size))
			}
			calls[i] = k
		}
		if err := interleave(m, calls, random, 1<<60); err != nil || m.aborted.Load() {
			t.Fatalf("seed %d, %s: %v", seed, m.name, err)
		}
	}
}

// Small chunks never come round to a slot again.
func TestASlotIsNotReusedWhileADeviceReadsIt(t *testing.T) {
	for seed, c := range []struct {
		spec string
		kind call.Kind
	}{{"1,1", call.Allreduce}, {"2x2", call.Allreduce}, {"3x1", call.Bcast}, {"2,1", call.Reduce}} {
		m := newModelOn(t, c.spec, false, config.Given{config.Leaders: {Text: "1"}}, withInbox(config.MaxChunk))
		k := oracle.Case{Signature: call.Signature{Kind: c.kind, Type: kernel.Int32, Count: 4*networkChunk/4 + 5}, Size: len(m.engines)}
		if err := interleave(m, []oracle.Case{k}, rand.New(rand.NewPCG(uint64(seed), 3)), 1<<60); err != nil {
			t.Errorf("%v on %s: %v", c.kind, c.spec, err)
		}
	}
}

func TestALoneRankCopiesOnlyWhatItDoesNotReduce(t *testing.T) {
	for _, algorithm := range []*inter.Algorithm{inter.RecursiveDoubling, inter.Rabenseifner, inter.Ring, inter.Pairwise} {
		m := newModelOn(t, "4x1", false, config.Given{config.Allreduce: {Text: algorithm.Name}}, withInbox(config.MaxChunk))
		k := oracle.Case{Signature: call.Signature{Kind: call.Allreduce, Type: kernel.Int32, Count: modelBytes / 4}, Size: 4}
		if err := m.playAll([]oracle.Case{k}); err != nil {
			t.Fatal(err)
		}
		want := int64(modelBytes)
		switch algorithm {
		case inter.Rabenseifner: // half goes out as it is, and three quarters come back
			want = modelBytes * 5 / 4
		case inter.Pairwise:
			want = modelBytes * 6 / 4
		}
		if got := m.engines[0].meter.Copied; got != want {
			t.Errorf("%s copies %d bytes, not %d", algorithm.Name, got, want)
		}
	}
}
