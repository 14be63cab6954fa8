package hier_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestEveryAlgorithmCostsWhatItsExplanationSays(t *testing.T) {
	for _, kind := range call.Kinds(call.Pipelined) {
		for _, name := range kind.Algorithms() {
			hiertest.Run(t, "3,1,2,1,2:cyclic", func(ctx context.Context, c *hier.Comm) error {
				s := call.Signature{Kind: kind, Type: kernel.Float32, Count: 10_007}
				if kind.Rooted() {
					s.Root = 3
				}
				if err := compareWithExplanation(ctx, c, s, false); err != nil {
					return fmt.Errorf("%v, %s: %w", kind, name, err)
				}
				e, err := c.Explain(c.Stats().Last)
				if err == nil && e.Algorithm.Name != name {
					err = fmt.Errorf("%s ran in place of %s", e.Algorithm.Name, name)
				}
				return err
			}, hier.WithAlgorithm(kind.String(), name), hier.WithSetting("HIER_CHUNK", "2k"))
		}
	}
}

func TestPredictedChoices(t *testing.T) {
	ranged := hier.WithAlgorithm("allreduce", "reduce-bcast:0-1k,rabenseifner:1M-")
	for _, k := range []struct {
		layout string
		call   hier.Call
		opt    hier.Option
		want   string
	}{
		{"1", hier.Call{Collective: "allreduce", Count: 1 << 20}, nil, "none small none"},
		{"4", hier.Call{Collective: "barrier"}, nil, "node tiny none"},
		{"2x2", hier.Call{Collective: "alltoall", Count: 3000, Type: "bfloat16"}, nil, "node, network small recursive-doubling"},
		{"4", hier.Call{Collective: "allreduce", Count: 256}, nil, "node small none"},
		{"4", hier.Call{Collective: "allreduce", Count: 1 << 20}, nil, "node large none"},
		{"4", hier.Call{Collective: "allreduce", Count: 1 << 20, Alloc: true}, nil, "node in-place none"},
		{"4", hier.Call{Collective: "allreduce", Count: 1 << 20}, hier.WithSharedMemory(false), "network large ring"},
		{"4", hier.Call{Collective: "bcast", Count: 2}, hier.WithSetting("HIER_LINEAR", "on"), "network large linear"},
		{"6x4", hier.Call{Collective: "allreduce", Count: 2}, nil, "node, network tiny recursive-doubling"},
		{"6x4", hier.Call{Collective: "allreduce", Count: 40_000_000}, nil, "node, network large ring"},
		{"6x4", hier.Call{Collective: "allreduce", Count: 1 << 40}, nil, "node, network large ring"},
		{"6x4", hier.Call{Collective: "allreduce", Count: 1 << 20, Type: "bf16"}, nil, "node, network large pairwise"},
		{"6x4", hier.Call{Collective: "Broadcast", Count: 40_000_000}, nil, "node, network large chain"},
		{"6x4", hier.Call{Collective: "bcast", Count: 2}, hier.WithAlgorithm("bcast", "multicast"), "node, network large multicast"},
		{"4", hier.Call{Collective: "bcast", Count: 1 << 20}, hier.WithAlgorithm("bcast", "multicast"), "node large none"},
		{"64x2", hier.Call{Collective: "allreduce", Count: 20_000}, nil, "node, network large rabenseifner"},
		{"2x2", hier.Call{Collective: "allreduce", Count: 255}, ranged, "node, network large reduce-bcast"},
		{"2x2", hier.Call{Collective: "allreduce", Count: 256}, ranged, "node, network small recursive-doubling"},
		{"2x2", hier.Call{Collective: "allreduce", Count: 1 << 18}, ranged, "node, network large rabenseifner"},
	} {
		e, err := hier.Predict(k.layout, k.call, k.opt)
		if err != nil {
			t.Fatal(err)
		}
		if got := e.Levels.Name + " " + e.Method.Name + " " + e.Algorithm.Name; got != k.want {
			t.Errorf("%+v on %s: got %q, want %q", k.call, k.layout, got, k.want)
		}
	}
}

func TestEachNodeSendsTheLeastItCan(t *testing.T) {
	for _, k := range []struct {
		collective, layout string
		opt                hier.Option
		want               float64 // the most that a node sends, in messages
	}{
		{"allreduce", "6x4", nil, 2 * 5.0 / 6}, {"allreduce", "3,1,2:cyclic", nil, 2 * 2.0 / 3},
		{"allreduce", "4x4", hier.WithReproducible(true), 2 * 3.0 / 4}, {"bcast", "6x4", nil, 1}, {"reduce", "6x4", nil, 1},
	} {
		e, err := hier.Predict(k.layout, hier.Call{Collective: k.collective, Count: 40_000_000}, k.opt)
		if err != nil {
			t.Fatal(err)
		}
		for _, node := range e.Nodes {
			var sent int64
			for _, rank := range node.Ranks {
				sent += e.Ranks[rank].BytesSent
			}
			if float64(sent) > k.want*160e6*1.0001 {
				t.Errorf("%s on %s: a node sends %d bytes", k.collective, k.layout, sent)
			}
		}
	}
}

func TestLoneRanksSendEachBlockOfAnAllgatherOnce(t *testing.T) {
	const count = 10_007
	for _, leaders := range []string{"1", "3"} {
		hiertest.Run(t, "3x1", func(ctx context.Context, c *hier.Comm) error {
			want, got := make([]int32, 3*count), make([]int32, 3*count)
			for i := range want {
				want[i] = int32(i + 1)
			}
			before := c.Stats().BytesSent
			if err := hier.Allgather(ctx, c, got, want[c.Rank()*count:][:count]); err != nil {
				return err
			}
			extra := c.Stats().BytesSent - before - 2*4*count
			if !slices.Equal(got, want) || extra < 0 || extra > 2*call.SignatureBytes {
				return fmt.Errorf("%s lanes: right: %v; %d bytes were sent beside two blocks", leaders, slices.Equal(got, want), extra)
			}
			return nil
		}, hier.WithAlgorithm("allgather", "ring"), hier.WithSetting("HIER_CHUNK", "2k"), hier.WithSetting("HIER_LEADERS", leaders))
	}
}

func TestPredictRefusesBadInput(t *testing.T) {
	good := hier.Call{Collective: "allreduce"}
	for want, err := range map[string]error{
		"is not a layout":      ranks.Second(hier.Predict("2y4", good)),
		"limit of 16384 ranks": ranks.Second(hier.Predict("1000x1000", good)),
		"limit for explaining": ranks.Second(hier.Predict("16000", good)),
		"is not a collective":  ranks.Second(hier.Predict("2", hier.Call{})),
		"is not a type":        ranks.Second(hier.Predict("2", hier.Call{Collective: "bcast", Type: "float31"})),
		"0 or more":            ranks.Second(hier.Predict("2", hier.Call{Collective: "bcast", Count: -1})),
		"root 2 is not a rank": ranks.Second(hier.Predict("2", hier.Call{Collective: "bcast", Root: 2})),
		"or use pairwise":      ranks.Second(hier.Predict("2", good, hier.WithReproducible(true), hier.WithAlgorithm("allreduce", "ring"))),
		"cannot run with":      ranks.Second(hier.Predict("2", good, hier.WithSetting("hier_linear", "1"), hier.WithAlgorithm("bcast", "chain"))),
	} {
		if testkit.Contains(t, fmt.Sprint(err), want); !errors.Is(err, hier.ErrInvalid) {
			t.Errorf("%v is not ErrInvalid", err)
		}
	}
}

func TestEachPlanIsLoggedOnceAndFallbacksToo(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		return errors.Join(ranks.Sum(ctx, c, 1), ranks.Sum(ctx, c, 500_000), ranks.Sum(ctx, c, 2), ranks.Sum(ctx, c, 600_000))
	}, hier.WithLogger(zap.New(core)), hier.WithSharedMemory(false))
	if plans := logs.FilterMessage("plan"); plans.Len() != 2 {
		t.Errorf("got %v", plans.All())
	}
	testkit.Contains(t, fmt.Sprint(logs.All()), "recursive-doubling", "ring", "because HIER_SHM is off")
}

func TestThePlanInTheLogNamesATransportOnlyIfItUsesOne(t *testing.T) {
	for layout, want := range map[string]string{"2": "none", "2x1": "tcp"} {
		core, logs := observer.New(zap.InfoLevel)
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error { return ranks.Sum(ctx, c, 1) },
			hier.WithLogger(zap.New(core)), hier.WithSetting("HIER_NET", "tcp"))
		if logs.FilterMessage("plan").FilterField(zap.String("transport", want)).Len() != 1 {
			t.Errorf("layout %s: got %v", layout, logs.All())
		}
	}
}

func TestTraceHoldsEveryCallOfEveryRank(t *testing.T) {
	path := filepath.Join(t.TempDir(), `a "trace".json`)
	for range 2 { // the second job replaces the first
		hiertest.Run(t, "2x2", func(ctx context.Context, c *hier.Comm) (err error) {
			for range 1000 {
				err = errors.Join(err, hier.Barrier(ctx, c))
			}
			return errors.Join(err, ranks.Sum(ctx, c, 1<<20))
		}, hier.WithSetting("HIER_TRACE", path))
	}
	counts := map[string][5]int{}
	for _, event := range testkit.Decode[testkit.Trace](t, testkit.ReadFile(t, path)).TraceEvents {
		if byRank := counts[event.Name]; event.Ph == "X" && event.Dur >= 0 {
			byRank[event.Pid]++
			counts[event.Name] = byRank
		}
	}
	for name, n := range map[string]int{"Barrier": 1000, "Allreduce": 1, "opening": 1001, "in the node": 1, "between nodes": 1, "fan-out": 1} {
		if counts[name] != [5]int{0, n, n, n, n} {
			t.Errorf("%s: by rank, there are %v", name, counts[name])
		}
	}
}

func TestTraceOverwritesNothingElse(t *testing.T) {
	path := testkit.WriteFile(t, filepath.Join(t.TempDir(), "thesis.txt"), "precious")
	errs, _ := hiertest.Errors(t.Context(), "2", hier.Barrier, hier.WithSetting("HIER_TRACE", path))
	ranks.Expect(t, errs, hier.ErrInvalid, ranks.Any, "is not a trace")
	if text, _ := os.ReadFile(path); string(text) != "precious" {
		t.Errorf("the file now holds %q", text)
	}
}

func TestAnOversizedCallIsRefusedQuickly(t *testing.T) {
	for layout, counts := range map[string]map[string]int{
		"128x128": {"alltoall": 1000, "alltoallv": 1000, "allreducefunc": 1 << 20, "allgather": 1000, "allgatherv": 1000, "scan": 1 << 27},
		"16384x1": {"allgather": 1000, "reducescatter": 1000},
	} {
		for collective, count := range counts {
			start := time.Now()
			_, err := hier.Predict(layout, hier.Call{Collective: collective, Count: count})
			if took := time.Since(start); !errors.Is(err, hier.ErrInvalid) || took > 8*time.Second {
				t.Fatalf("%s on %s gave %v after %v", collective, layout, err, took)
			}
			testkit.Contains(t, err.Error(), "limit for explaining")
		}
	}
}
