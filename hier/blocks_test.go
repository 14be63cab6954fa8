package hier_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

// onManyLayouts gives all ranks the same random numbers, and names their seed in a failure.
func onManyLayouts(t *testing.T, run func(context.Context, *hier.Comm, *rand.Rand) error) {
	for _, k := range [][3]string{
		{"1"}, {"2"}, {"5"}, {"2x2"}, {"3,1,4:cyclic"}, {"3", "HIER_SHM", "off"}, {"3,2", "HIER_REPRODUCIBLE", "on"}, {"1,2", "HIER_LINEAR", "on"},
		{"2,1", "HIER_SMALL", "0"}, {"3x1", "HIER_SMALL", "0"}, {"2", "HIER_SMALL", "0"},
	} {
		var opts []hier.Option
		if k[1] != "" {
			opts = append(opts, hier.WithSetting(k[1], k[2]))
		}
		seed := rand.Uint64()
		hiertest.Run(t, k[0], func(ctx context.Context, c *hier.Comm) error {
			if err := run(ctx, c, rand.New(rand.NewPCG(seed, 0))); err != nil {
				return fmt.Errorf("%v, seed %d: %w", k, seed, err)
			}
			return nil
		}, opts...)
	}
}

// anyBytes reaches every way that blocks travel.
func anyBytes(random *rand.Rand) int {
	return random.IntN([]int{2, 40, 2048, 2048, 20_000, 150_000}[random.IntN(6)])
}

func TestBlockCallsMatchTheOracleAndTheirExplanations(t *testing.T) {
	onManyLayouts(t, func(ctx context.Context, c *hier.Comm, random *rand.Rand) error {
		room := 150_000 * c.Size()
		shared, err := hier.Alloc[byte](ctx, c, 2*room)
		defer hier.Free(shared) //nolint:errcheck // TestAllocAndFree checks it
		private := make([]byte, 2*room)
		for i := 0; i < 48 && err == nil; i++ {
			k := oracle.Case{Size: c.Size(), Seed: random.Uint64()}
			k.Kind, k.Type = call.Kinds(call.Blockwise | call.Prefix | call.Pattern)[i%8], kernel.Type(random.IntN(int(kernel.NumTypes)))
			if k.Count = int64(k.Type.Count(anyBytes(random))); k.Kind.Rooted() {
				k.Root = int16(random.IntN(c.Size()))
			}
			if op := kernel.Op(random.IntN(int(kernel.NumOps))); k.Kind.Reduces() && op.Check(k.Type) == nil && (op != kernel.Prod || !k.Type.IsHalf()) {
				k.Op = op
			}
			memory := [][]byte{private, shared}[random.IntN(2)]
			dstBytes, srcBytes := k.Lengths()
			dst, src := memory[:dstBytes], memory[room:][:srcBytes]
			if k.Kind == call.Multicast || !k.Kind.Is(call.Pattern) && rand.IntN(2) == 0 { // each rank for itself
				dst, src = k.Signature.InPlace(c.Rank(), memory[:k.Bytes(c.Size())])
			}
			err = checkBlockCall(ctx, c, k, dst, src)
		}
		return err
	})
}

func checkBlockCall(ctx context.Context, c *hier.Comm, k oracle.Case, dst, src []byte) error {
	k.Filler(c.Rank())(src)
	before := c.Stats()
	if err := bind.Call(ctx, c, k.Signature, dst, src)(); err != nil {
		return err
	}
	if wrong := k.Wrong(c.Rank(), dst); wrong > 0 {
		return fmt.Errorf("%v: %d elements are wrong", k.Signature, wrong)
	}
	what := c.Stats().Last
	if k.Kind.Is(call.Pattern) {
		what = hier.Call{Collective: k.Kind.String(), Count: int(k.Count), Type: k.Type.String(), Op: hier.Op(k.Op), Root: int(k.Root)}
	}
	return checkCost(c, before, what)
}

func TestSmallBlocksCrossOnceBetweenTwoNodes(t *testing.T) {
	barrier, _ := hier.Predict("4x8", hier.Call{Collective: "barrier"})
	e, err := hier.Predict("4x8", hier.Call{Collective: "alltoall", Count: 100})
	if err != nil {
		t.Fatal(err)
	}
	messages := int64(0)
	for rank, cost := range e.Ranks {
		messages += cost.Messages - barrier.Ranks[rank].Messages
	}
	if e.Algorithm.Name != "combined" || messages != 4*3 {
		t.Errorf("%d messages beside the signature exchange:\n%v", messages, e)
	}
	hiertest.Run(t, "5,1,6:cyclic", func(ctx context.Context, c *hier.Comm) (err error) {
		k := oracle.Case{Signature: call.Signature{Kind: call.Alltoall, Count: 2000}, Size: c.Size()}
		return checkBlockCall(ctx, c, k, make([]byte, k.Bytes(k.Size)), make([]byte, k.Bytes(k.Size)))
	})
	hiertest.Run(t, "17,2,15", func(ctx context.Context, c *hier.Comm) (err error) { // a Gather has fewer blocks to carry
		for _, kind := range []call.Kind{call.Gather, call.Scatter} {
			k := oracle.Case{Signature: call.Signature{Kind: kind, Count: 2000, Root: 18}, Size: c.Size()}
			dst, src := k.Lengths()
			err = errors.Join(err, checkBlockCall(ctx, c, k, make([]byte, dst), make([]byte, src)))
		}
		return err
	})
}

func TestAlltoallInPlaceTakesSeveralLaps(t *testing.T) {
	hiertest.Run(t, "2,1", func(ctx context.Context, c *hier.Comm) error {
		k := oracle.Case{Signature: call.Signature{Kind: call.Alltoall, Count: 3 << 20}, Size: c.Size()}
		whole := make([]byte, k.Bytes(k.Size))
		return checkBlockCall(ctx, c, k, whole, whole)
	})
}

func TestVaryingCountsMatchANaiveCopy(t *testing.T) {
	onManyLayouts(t, func(ctx context.Context, c *hier.Comm, random *rand.Rand) (err error) {
		for i := 0; i < 8 && err == nil; i++ {
			most, root, me, seed := anyBytes(random)/2, random.IntN(c.Size()), c.Rank(), random.IntN(1000)
			block := func(from, to int) []byte {
				return letter(seed+from*16+to, max(0, rand.New(rand.NewPCG(uint64(seed+from), uint64(to))).IntN(most+most/4+1)-most/4))
			}
			join := func(of func(rank int) []byte) (whole []byte, counts []int) {
				for rank := range c.Size() {
					whole, counts = append(whole, of(rank)...), append(counts, len(of(rank)))
				}
				return whole, counts
			}
			check := func(name string, want []byte, run func(dst []byte) error) {
				dst := slices.Repeat([]byte{0xAA}, len(want))
				err = errors.Join(err, run(dst), ranks.Same(name, dst, want))
			}
			src, srcCounts := join(func(to int) []byte { return block(me, to) })
			want, counts := join(func(from int) []byte { return block(from, me) })
			check("AlltoallV", want, func(dst []byte) error { return hier.AlltoallV(ctx, c, dst, counts, src, srcCounts) })
			check("ScatterV", block(root, me), func(dst []byte) error { return hier.ScatterV(ctx, c, dst, src, srcCounts, root) })
			want, counts = join(func(from int) []byte { return block(from, root) })
			check("AllgatherV", want, func(dst []byte) error { return hier.AllgatherV(ctx, c, dst, block(me, root), counts) })
			if me != root {
				want, counts = nil, nil
			}
			check("GatherV", want, func(dst []byte) error { return hier.GatherV(ctx, c, dst, block(me, root), counts, root) })
		}
		return err
	})
}

func TestAllreduceFuncFoldsInRankOrder(t *testing.T) {
	type element struct {
		hash  uint64
		ranks [3]uint8
	}
	combine := func(a, b element) element {
		if b.ranks[0] != a.ranks[0]+1 {
			panic("the function was given what is no rank's next element")
		}
		return element{a.hash*31 + b.hash, b.ranks}
	}
	onManyLayouts(t, func(ctx context.Context, c *hier.Comm, random *rand.Rand) (err error) {
		for _, count := range []int{0, 1, random.IntN(3000), 66_000 + random.IntN(10)} {
			input := func(rank, i int) element { return element{uint64(rank*count + i), [3]uint8{uint8(rank), 1, 2}} }
			own, want := make([]element, count), make([]element, count)
			for i := range own {
				own[i], want[i] = input(c.Rank(), i), input(0, i)
				for rank := 1; rank < c.Size(); rank++ {
					want[i] = combine(want[i], input(rank, i))
				}
			}
			err = errors.Join(err, hier.AllreduceFunc(ctx, c, own, own, combine), ranks.Same("fold", own, want))
		}
		return err
	})
}

func TestSharedDataIsFilledOnceANode(t *testing.T) {
	onManyLayouts(t, func(ctx context.Context, c *hier.Comm, random *rand.Rand) (err error) {
		for _, bytes := range []int{0, 1 + random.IntN(100), 1_000_000 + random.IntN(100)} {
			root, want, fills := random.IntN(c.Size()), letter(bytes, bytes), 0
			filled, fillErr := hier.Share(ctx, c, bytes, func(data []byte) error {
				fills++
				copy(data, want)
				return nil
			})
			sent, sendErr := hier.ShareFrom(ctx, c, want[:bytes*(1-min(1, c.Rank()^root))], root)
			err = errors.Join(err, fillErr, sendErr, ranks.Same("Share", filled, want), ranks.Same("ShareFrom", sent, want),
				ranks.Same("fills", []int{fills}, []int{1 - min(1, c.LocalRank())}), hier.Free(filled), hier.Free(sent))
		}
		return err
	})
	var sent atomic.Int64
	hiertest.Run(t, "3x3", func(ctx context.Context, c *hier.Comm) error {
		data, err := hier.ShareFrom(ctx, c, make([]byte, 1<<20), 4)
		sent.Add(c.Stats().BytesSent)
		return errors.Join(err, hier.Free(data))
	})
	if sent.Load()>>20 != 2 {
		t.Errorf("%d bytes crossed the network to give 1 MiB to two other nodes", sent.Load())
	}
}

func TestBlockCallsThatDisagreeChangeNothing(t *testing.T) {
	type attempt = func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error
	ones := func(n int) []int32 { return slices.Repeat([]int32{1}, n) }
	for text, try := range map[string]attempt{
		"root 1": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.Gather(ctx, c, dst[:3*n], ones(n), odd)
		},
		"Scatter(": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.Scatter(ctx, c, dst[:n+odd], ones(3*n), 0)
		},
		"Alltoall(": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.Alltoall(ctx, c, dst[:3*n*(1-odd)], ones(3*n*(1-odd)))
		},
		"Allgather(": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			if odd == 1 {
				return hier.Allgather(ctx, c, dst[:3*n], ones(n))
			}
			return hier.Gather(ctx, c, dst[:3*n], ones(n), 0)
		},
		"Prod": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.Exscan(ctx, c, dst[:n], ones(n), hier.Op(odd)*hier.Prod)
		},
		"in GatherV, rank 1 gives": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.GatherV(ctx, c, dst[:3*n], ones(n+odd), []int{n, n, n}, 0)
		},
		"to rank 1, which expects": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.AllgatherV(ctx, c, dst[:3*n], ones(n), []int{n + odd, n, n - odd})
		},
		"elements of 4 bytes": func(ctx context.Context, c *hier.Comm, dst []int32, n, odd int) error {
			return hier.AllreduceFunc(ctx, c, dst[:n+odd], ones(n+odd), func(a, _ int32) int32 { return a })
		},
	} {
		for layout, n := range map[string]int{"3": 2, "2,1": 10_000} {
			ranks.Expect(t, ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
				dst := slices.Repeat([]int32{7}, 3*n)
				err := try(ctx, c, dst, n, c.Rank()%2)
				if slices.ContainsFunc(dst, func(x int32) bool { return x != 7 }) {
					return errors.New("dst was changed")
				}
				return err
			}), hier.ErrMismatch, ranks.Any, text)
		}
	}
}

func TestBadBlockCallsFailEveryRank(t *testing.T) {
	x, y := make([]int, 6), make([]int, 6)
	for text, bad := range map[string]ranks.Body{
		"dst must have 4": func(ctx context.Context, c *hier.Comm) error { return hier.Gather(ctx, c, x, y[:2], 0) },
		"root 2 is not":   func(ctx context.Context, c *hier.Comm) error { return hier.Scatter(ctx, c, x, y, 2) },
		"a multiple of 2": func(ctx context.Context, c *hier.Comm) error { return hier.Alltoall(ctx, c, x[:3], y[:3]) },
		"overlap":         func(ctx context.Context, c *hier.Comm) error { return hier.Scan(ctx, c, x[1:], x[:5], hier.Sum) },
		"one for each":    func(ctx context.Context, c *hier.Comm) error { return hier.GatherV(ctx, c, x, y, []int{6}, 0) },
		"rank 1 is -1":    func(ctx context.Context, c *hier.Comm) error { return hier.ScatterV(ctx, c, x, y, []int{1, -1}, 0) },
		"add up to 5":     func(ctx context.Context, c *hier.Comm) error { return hier.AllgatherV(ctx, c, x, y, []int{2, 3}) },
		"add up to more":  func(ctx context.Context, c *hier.Comm) error { return hier.AlltoallV(ctx, c, x, []int{6, 1}, y, nil) },
		"string cannot be": func(ctx context.Context, c *hier.Comm) error {
			return hier.AllreduceFunc(ctx, c, nil, nil, func(a, _ string) string { return a })
		},
	} {
		ranks.Expect(t, ranks.Failures(t, "2", ranks.ExceptOn(0, bad, hier.Barrier)), hier.ErrInvalid, 0, text)
	}
	for text, fill := range map[string]func([]int) error{
		"no such file": func([]int) error { return errors.New("no such file") },
		"panic":        func([]int) error { panic("oops") },
	} {
		errs := ranks.Failures(t, "2", func(ctx context.Context, c *hier.Comm) error {
			return ranks.Second(hier.Share(ctx, c, 10, fill))
		})
		ranks.Expect(t, errs[1:], hier.ErrPeerFailed, 0, text)
	}
}
