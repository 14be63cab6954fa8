//go:build system

package coll

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
)

func TestFourThousandRanksInMemory(t *testing.T) {
	m := newModel(t, "128x32", true, config.Given{config.Small: {Text: "64"}})
	var calls []oracle.Case
	for _, s := range []call.Signature{{Count: 2}, {Count: 40}, {Kind: call.Bcast, Count: 300, Root: 2077}, {Kind: call.ReduceScatter, Count: 1}} {
		s.Type = kernel.Int32
		calls = append(calls, oracle.Case{Signature: s, Size: 4096})
	}
	if err := interleave(m, calls, rand.New(rand.NewPCG(1, 2)), math.MaxInt); err != nil {
		t.Fatal(err)
	}
}
