package gpuipc_test

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestOnlyTheNodesResultCrosses(t *testing.T) {
	e, err := gpuipc.Predict("6x4", hier.Call{Collective: "allreduce", Count: 40_000_000, Alloc: true})
	if err != nil {
		t.Fatal(err)
	}
	var sent, operations int64
	for _, cost := range e.Ranks {
		sent, operations = sent+cost.BytesSent, operations+cost.Operations
	}
	// Each of 6 nodes sends 2*5/6 of 160 MB, and each element takes 23 additions.
	if sent < 1600e6 || sent > 1602e6 || operations != 23*40_000_000 {
		t.Errorf("%d bytes and %d operations:\n%v", sent, operations, e)
	}
	testkit.Contains(t, e.String(), "pinned memory, in a pipeline that overlaps kernels and network", "4 a node")
}

func TestPredictRefusesWhatCannotRun(t *testing.T) {
	for says, what := range map[string]hier.Call{
		"do not reduce int8": {Collective: "reduce", Type: "int8"}, "does not run on GPU memory: use allreduce": {Collective: "scan"},
		"0 or more": {Collective: "bcast", Count: -1}, "root 8": {Collective: "bcast", Root: 8}, "not a collective": {},
	} {
		_, err := gpuipc.Predict("2x4", what)
		if err := expect(err, hier.ErrInvalid, -1, says); err != nil {
			t.Error(err)
		}
	}
	e, err := gpuipc.Predict("33", hier.Call{Collective: "allgather", Count: 5})
	if err != nil {
		t.Fatal(err)
	}
	testkit.Contains(t, e.Levels.Why, "a kernel sums 32 at most")
}

var counted = register("counted", func(ctx context.Context, r *rank) error {
	whole, err := gpuipc.Alloc[byte](ctx, r.Comm, 2*5001*r.Size())
	for _, kind := range call.Kinds(call.Pipelined | call.Blockwise) {
		s, before := call.Signature{Kind: kind, Type: kernel.Float16, Count: 5001, Root: 1}, r.Stats().Cost
		e, explainErr := r.Explain(hier.Call{Collective: kind.String(), Type: "float16", Count: 5001, Root: 1, Alloc: true})
		err = cmp.Or(err, explainErr, inPlace(s, r.Rank(), whole.Slice(0, s.Bytes(r.Size()))).Run(ctx, r.Comm), r.Wait(ctx, 0))
		for err == nil && r.Core().Core().HasRequests() {
			runtime.Gosched()
		}
		if err != nil {
			return err
		}
		after, want := r.Stats().Cost, e.Ranks[r.Rank()]
		if got := (hier.Cost{BytesSent: after.BytesSent - before.BytesSent, Messages: after.Messages - before.Messages, Operations: after.Operations - before.Operations}); got != want {
			return fmt.Errorf("%v cost %+v, and Explain says %+v", s, got, want)
		}
	}
	return nil
})

func TestExplainCountsWhatIsSent(t *testing.T) {
	run(t, "2,3,2", smallChunks, counted...)
	run(t, "3", smallChunks, counted...)
	run(t, "2,1", append([]string{"HIER_GPU_IPC=off"}, smallChunks...), counted...)
}

func TestPredictShowsGPUDirectOnlyOverVerbs(t *testing.T) {
	for net, want := range map[string]string{"auto": "gpudirect verbs", "tcp": "host tcp"} {
		e, err := gpuipc.Predict("2x1", hier.Call{Collective: "bcast", Count: 5}, hier.WithSetting("HIER_GPU_DIRECT", "force"), hier.WithSetting("HIER_NET", net))
		if err != nil || e.Levels.Name+" "+e.Transport.Name != want {
			t.Errorf("HIER_NET=%s: want %s: %v\n%v", net, want, err, e)
		}
	}
}
