package hier_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var collectives = call.Kinds(call.Collective)

// A collective is one rank's call through the typed API, with its right result.
type collective struct {
	comm                 *hier.Comm
	kind                 call.Kind
	root                 int
	dst, src, want       []int64
	dstCounts, srcCounts []int
}

// drawCollective works the result out from who sends and who receives each block.
func drawCollective(c *hier.Comm, index int, random *rand.Rand, buffer func(length int) []int64) *collective {
	k := &collective{comm: c, kind: collectives[index], root: random.IntN(c.Size())}
	me, size, seed, longest := c.Rank(), c.Size(), random.Int64(), anyBytes(random)/8
	lengths := slices.Repeat([]int{longest}, size*size)
	for i := 0; i < len(lengths) && k.kind.Is(call.Varying); i++ {
		lengths[i] = pick(random, 0, 1, random.IntN(longest+1), longest)
	}
	senders, receivers := k.kind.Senders(), k.kind.Receivers()
	block := func(from, to int) []int64 {
		if receivers != call.Owner {
			to = 0
		}
		if senders != call.Owner {
			return ranks.Numbers(seed+int64(to)<<48, from, lengths[to])
		}
		return ranks.Numbers(seed+int64(to)<<48, from, lengths[from*size+to])
	}
	var input []int64
	for to := range receivers.Blocks(size) {
		input, k.srcCounts = append(input, block(me, to)...), append(k.srcCounts, len(block(me, to)))
	}
	switch senders {
	case call.Root:
		k.want = block(k.root, me)
	case call.Owner:
		for from := range size {
			k.want, k.dstCounts = append(k.want, block(from, me)...), append(k.dstCounts, len(block(from, me)))
		}
	case call.Everyone:
		k.want = make([]int64, len(block(0, me)))
		for from := range map[call.Kind]int{call.Scan: me + 1 - size, call.Exscan: me - size}[k.kind] + size {
			for i, value := range block(from, me) {
				k.want[i] += value
			}
		}
	}
	if receivers == call.Root && me != k.root {
		k.want = nil
	}
	k.dst, k.src = buffer(len(k.want)), buffer(len(input))
	clear(k.dst)
	if copy(k.src, input); k.kind == call.Bcast {
		k.dst = k.src
	}
	return k
}

func (k *collective) check() error { return ranks.Same(k.kind.String(), k.dst, k.want) }

func add(a, b int64) int64 { return a + b }

func (k *collective) run(ctx context.Context) error {
	c, dst, src := k.comm, k.dst, k.src
	return map[call.Kind]func() error{
		call.Allreduce:      func() error { return hier.Allreduce(ctx, c, dst, src, hier.Sum) },
		call.Reduce:         func() error { return hier.Reduce(ctx, c, dst, src, hier.Sum, k.root) },
		call.Bcast:          func() error { return hier.Bcast(ctx, c, dst, k.root) },
		call.Allgather:      func() error { return hier.Allgather(ctx, c, dst, src) },
		call.ReduceScatter:  func() error { return hier.ReduceScatter(ctx, c, dst, src, hier.Sum) },
		call.Barrier:        func() error { return hier.Barrier(ctx, c) },
		call.Gather:         func() error { return hier.Gather(ctx, c, dst, src, k.root) },
		call.Scatter:        func() error { return hier.Scatter(ctx, c, dst, src, k.root) },
		call.Alltoall:       func() error { return hier.Alltoall(ctx, c, dst, src) },
		call.Scan:           func() error { return hier.Scan(ctx, c, dst, src, hier.Sum) },
		call.Exscan:         func() error { return hier.Exscan(ctx, c, dst, src, hier.Sum) },
		call.GatherV:        func() error { return hier.GatherV(ctx, c, dst, src, k.dstCounts, k.root) },
		call.ScatterV:       func() error { return hier.ScatterV(ctx, c, dst, src, k.srcCounts, k.root) },
		call.AllgatherV:     func() error { return hier.AllgatherV(ctx, c, dst, src, k.dstCounts) },
		call.ReduceScatterV: func() error { return hier.ReduceScatterV(ctx, c, dst, src, k.srcCounts, hier.Sum) },
		call.AlltoallV:      func() error { return hier.AlltoallV(ctx, c, dst, k.dstCounts, src, k.srcCounts) },
		call.AllreduceFunc:  func() error { return hier.AllreduceFunc(ctx, c, dst, src, add) },
	}[k.kind]()
}

func (k *collective) start(ctx context.Context) *hier.Request {
	c, dst, src := k.comm, k.dst, k.src
	defer clear(k.dstCounts) // the request must have its own
	defer clear(k.srcCounts)
	return map[call.Kind]func() *hier.Request{
		call.Allreduce:      func() *hier.Request { return hier.StartAllreduce(ctx, c, dst, src, hier.Sum) },
		call.Reduce:         func() *hier.Request { return hier.StartReduce(ctx, c, dst, src, hier.Sum, k.root) },
		call.Bcast:          func() *hier.Request { return hier.StartBcast(ctx, c, dst, k.root) },
		call.Allgather:      func() *hier.Request { return hier.StartAllgather(ctx, c, dst, src) },
		call.ReduceScatter:  func() *hier.Request { return hier.StartReduceScatter(ctx, c, dst, src, hier.Sum) },
		call.Barrier:        func() *hier.Request { return hier.StartBarrier(ctx, c) },
		call.Gather:         func() *hier.Request { return hier.StartGather(ctx, c, dst, src, k.root) },
		call.Scatter:        func() *hier.Request { return hier.StartScatter(ctx, c, dst, src, k.root) },
		call.Alltoall:       func() *hier.Request { return hier.StartAlltoall(ctx, c, dst, src) },
		call.Scan:           func() *hier.Request { return hier.StartScan(ctx, c, dst, src, hier.Sum) },
		call.Exscan:         func() *hier.Request { return hier.StartExscan(ctx, c, dst, src, hier.Sum) },
		call.GatherV:        func() *hier.Request { return hier.StartGatherV(ctx, c, dst, src, k.dstCounts, k.root) },
		call.ScatterV:       func() *hier.Request { return hier.StartScatterV(ctx, c, dst, src, k.srcCounts, k.root) },
		call.AllgatherV:     func() *hier.Request { return hier.StartAllgatherV(ctx, c, dst, src, k.dstCounts) },
		call.ReduceScatterV: func() *hier.Request { return hier.StartReduceScatterV(ctx, c, dst, src, k.srcCounts, hier.Sum) },
		call.AlltoallV:      func() *hier.Request { return hier.StartAlltoallV(ctx, c, dst, k.dstCounts, src, k.srcCounts) },
		call.AllreduceFunc:  func() *hier.Request { return hier.StartAllreduceFunc(ctx, c, dst, src, add) },
	}[k.kind]()
}

func ordinary(length int) []int64 { return make([]int64, length) }

// costSince returns what this rank has spent since it took some Stats.
func costSince(c *hier.Comm, before hier.Stats) hier.Cost {
	after := c.Stats()
	return hier.Cost{BytesSent: after.BytesSent - before.BytesSent, Messages: after.Messages - before.Messages, Operations: after.Operations - before.Operations}
}

// checkCost compares costSince with the explanation of a call.
func checkCost(c *hier.Comm, before hier.Stats, what hier.Call) error {
	spent := costSince(c, before)
	e, err := c.Explain(what)
	if err == nil && e.Ranks[c.Rank()] != spent {
		err = fmt.Errorf("%+v: counted %+v, but the explanation is\n%v", what, spent, e)
	}
	return err
}

func TestEveryCollectiveIsExplainedAsItRan(t *testing.T) {
	onManyLayouts(t, func(ctx context.Context, c *hier.Comm, random *rand.Rand) error {
		for i := range 2 * len(collectives) {
			k, before := drawCollective(c, i%len(collectives), random, ordinary), c.Stats()
			err := errors.Join(k.run(ctx), k.check())
			spent := costSince(c, before)
			e, explainErr := c.Explain(c.Stats().Last)
			if err := errors.Join(err, explainErr); err != nil {
				return err
			}
			// Where only some ranks know the counts, the explanation takes all blocks to be the longest.
			predicted, isBound := e.Ranks[c.Rank()], k.kind.Is(call.Varying) && !k.kind.SharesCounts()
			if !strings.EqualFold(e.Call.Collective, k.kind.String()) || spent.BytesSent > predicted.BytesSent || !isBound && spent != predicted {
				return fmt.Errorf("%v: counted %+v, but the explanation is\n%v", k.kind, spent, e)
			}
		}
		return nil
	})
}

func TestEveryCollectiveIsLoggedAndTraced(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	path := filepath.Join(t.TempDir(), "trace.json")
	hiertest.Run(t, "2,1", func(ctx context.Context, c *hier.Comm) (err error) {
		random := rand.New(rand.NewPCG(1, 1))
		for i := range collectives {
			err = errors.Join(err, drawCollective(c, i, random, ordinary).run(ctx))
		}
		return err
	}, hier.WithLogger(zap.New(core)), hier.WithSetting("HIER_TRACE", path))
	trace, _ := os.ReadFile(path)
	plans := logs.FilterMessage("plan").All()
	if len(plans) != len(collectives) {
		t.Fatalf("got %v", plans)
	}
	for i, kind := range collectives {
		if fields := plans[i].ContextMap(); !strings.HasPrefix(fmt.Sprint(fields["call"]), kind.String()) || fields["method"] == "" || fields["why"] == "" {
			t.Errorf("%v was logged as %v", kind, fields)
		}
		testkit.Contains(t, string(trace), fmt.Sprintf(`"name":%q`, kind))
	}
}

func TestAPanicInAStartedFunctionFailsEveryRank(t *testing.T) {
	errs := ranks.Failures(t, "2", func(ctx context.Context, c *hier.Comm) error {
		err := hier.StartAllreduceFunc(ctx, c, []int{0}, []int{1}, func(a, b int) int { return a / (b - c.Rank()) }).Wait()
		return errors.Join(err, hier.Barrier(ctx, c))
	})
	ranks.Expect(t, errs, hier.ErrPeerFailed, 1, "panicked", "divide by zero")
}

func TestAStartedFunctionThatEndsItsGoroutineIsNoSuccess(t *testing.T) {
	for _, err := range ranks.Failures(t, "2", func(ctx context.Context, c *hier.Comm) error {
		return hier.StartAllreduceFunc(ctx, c, []int{0}, []int{1}, func(int, int) int { runtime.Goexit(); return 0 }).Wait()
	}) {
		if err == nil {
			t.Error("Wait returned nil")
		}
	}
}
