//go:build system

package test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// noiseRank sums floats whose bits show any change of order, passes a long message round, and prints what it got and how.
var noiseRank = withTimeout("noise", time.Minute, func(ctx context.Context, c *hier.Comm) error {
	random, hash := rand.New(rand.NewPCG(uint64(c.Rank()), 1)), sha256.New()
	for _, count := range []int{3, 5_000, 15_000, 100_001, 3_000_001} {
		values, passed := make([]float32, count), make([]float32, count)
		for i := range values {
			values[i] = float32(random.NormFloat64())
		}
		next, previous := (c.Rank()+1)%c.Size(), (c.Rank()+c.Size()-1)%c.Size()
		if err := errors.Join(hier.Allreduce(ctx, c, values, values, hier.Sum), hier.SendRecv(ctx, c, passed, previous, values, next, 0)); err != nil {
			return err
		}
		e, err := c.Explain(c.Stats().Last)
		if err != nil || !slices.Equal(values, passed) {
			return errors.Join(err, errors.New("two ranks have different sums"))
		}
		hash.Write(raw.Bytes(values))
		fmt.Println(e.Algorithm, e.Transport)
	}
	fmt.Printf("bits %x\n", hash.Sum(nil))
	return nil
})

func sumNoise(t *testing.T, nodeOf []int, env []string, wanted ...string) (bits string) {
	t.Helper()
	ranks := startOnHosts(t, nodeOf, env, noiseRank...)
	output := ranks.Ends(0)
	for _, text := range wanted {
		if !strings.Contains(output, text) {
			t.Errorf("with %v, there is no %q in:\n%s", env, text, output)
		}
	}
	return regexp.MustCompile(`bits \w+`).FindString(output)
}

func TestALinkWithDelayChangesThePlansAndNotTheBits(t *testing.T) {
	if !testkit.InNetlab(t, 5, "1gbit") {
		return
	}
	nodeOf, compressed := []int{0, 0, 1, 2, 3, 4}, []string{"HIER_COMPRESS=int8"}
	exact, rounded := sumNoise(t, nodeOf, nil, "recursive-doubling", "ring"), sumNoise(t, nodeOf, compressed, "cross as int8")
	testkit.ShellOn(t, 0, testkit.Path("scripts", "add-delay")+" 5000")
	for _, env := range [][]string{nil, {"HIER_CONNECTIONS=7", "HIER_ENCRYPT=on"}} {
		if sumNoise(t, nodeOf, env, "all-pairs", "pairwise", "chunks in flight", "a round trip of 1") != exact {
			t.Errorf("with %v, the bits have changed", env)
		}
	}
	if sumNoise(t, nodeOf, compressed) != rounded || rounded == exact {
		t.Error("compressed sums depend on the link, or are not rounded")
	}
}

func TestCappedConnectionsGetSeveralByDefault(t *testing.T) {
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 2, "none") {
		return
	}
	testkit.ShellOn(t, 0, testkit.Path("scripts", "cap-flows")+" 50mbit")
	if sumNoise(t, []int{0, 1}, nil, "over 16 connection") != sumNoise(t, []int{0, 1}, []string{"HIER_CONNECTIONS=5"}, "over 5 connection") {
		t.Error("the number of connections has changed the bits")
	}
}

// Ranks of a small node have more peers than those of a large one, and so fewer connections for each.
func TestUnevenNodesCutMessagesIntoTheSameStripes(t *testing.T) {
	if testkit.InNetlab(t, 2, "none") {
		sumNoise(t, []int{0, 0, 0, 0, 0, 0, 1}, []string{"HIER_CONNECTIONS=32"}, "over 32 connection")
	}
}

// The first chunks are on their way when the mismatch is found, and nobody reads them.
var earlyMismatchRank = withTimeout("early mismatch", time.Minute, func(ctx context.Context, c *hier.Comm) error {
	count := 4_000_000 + c.Rank()/(c.Size()-1)
	dst, src := make([]float32, count), slices.Repeat([]float32{1}, count)
	if err := hier.Allreduce(ctx, c, dst, src, hier.Sum); !errors.Is(err, hier.ErrMismatch) || slices.Max(dst) != 0 {
		return fmt.Errorf("dst has changed, or the error is not a mismatch: %w", err)
	}
	return nil
})

func TestAMismatchOnALinkWithDelayLeavesDstAlone(t *testing.T) {
	if !testkit.InNetlab(t, 4, "1gbit") {
		return
	}
	testkit.ShellOn(t, 0, testkit.Path("scripts", "add-delay")+" 2000")
	for _, nodeOf := range [][]int{{0, 1}, {0, 1, 2, 3}, {0, 0, 1, 1, 2, 2}} {
		startOnHosts(t, nodeOf, nil, earlyMismatchRank...).Ends(0)
	}
}
