package gpuipc_test

import (
	"cmp"
	"context"
	"fmt"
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
	testkit.Contains(t, e.String(), "pinned memory, in a pipeline that overlaps kernel, copies and network", "4 a group")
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
	if err != nil {
		return err
	}
	for _, kind := range call.Kinds(call.Pipelined) {
		s := call.Signature{Kind: kind, Type: kernel.Float16, Count: 5001, Root: 1}
		before := r.HostStats("lane", "Comm").Cost.BytesSent
		e, explainErr := r.Explain(hier.Call{Collective: kind.String(), Type: "float16", Count: 5001, Root: 1})
		if err = cmp.Or(explainErr, inPlace(s, r.Rank(), whole.Slice(0, s.Bytes(r.Size()))).Run(ctx, r.Comm)); err != nil {
			break
		}
		if got, want := r.HostStats("lane", "Comm").Cost.BytesSent-before, e.Ranks[r.Rank()].BytesSent; got != want {
			err = fmt.Errorf("%v sent %d bytes, and Explain says %d", s, got, want)
		}
	}
	return err
})

func TestExplainCountsWhatIsSent(t *testing.T) { run(t, "2,3,2", smallChunks, counted...) }

// countedMessages compares two counts, since the world's statistics hold the signature exchange too.
var countedMessages = register("counted-messages", func(ctx context.Context, r *rank) error {
	whole, err := gpuipc.Alloc[byte](ctx, r.Comm, 2001*r.Size())
	for _, kind := range call.Kinds(call.Blockwise) {
		var unexplained []hier.Cost
		for _, count := range []int{0, 2001} {
			s, before := call.Signature{Kind: kind, Type: kernel.Uint8, Count: int64(count), Root: 1}, r.HostStats("world").Cost
			e, explainErr := r.Explain(hier.Call{Collective: kind.String(), Type: "uint8", Count: count, Root: 1})
			if err := cmp.Or(err, explainErr, inPlace(s, r.Rank(), whole.Slice(0, s.Bytes(r.Size()))).Run(ctx, r.Comm)); err != nil {
				return err
			}
			after, want := r.HostStats("world").Cost, e.Ranks[r.Rank()]
			unexplained = append(unexplained, hier.Cost{
				BytesSent: after.BytesSent - before.BytesSent - want.BytesSent, Messages: after.Messages - before.Messages - want.Messages,
			})
		}
		if unexplained[0] != unexplained[1] {
			return fmt.Errorf("beyond what Explain says, an empty %v sent %+v, and a full one %+v", kind, unexplained[0], unexplained[1])
		}
	}
	return nil
})

func TestExplainCountsTheBlocksSent(t *testing.T) { run(t, "2,1,1", smallChunks, countedMessages...) }

func TestPredictShowsGPUDirectOnlyOverVerbs(t *testing.T) {
	for net, want := range map[string]string{"auto": "gpudirect verbs", "tcp": "host tcp"} {
		e, err := gpuipc.Predict("2x1", hier.Call{Collective: "bcast", Count: 5}, hier.WithSetting("HIER_GPU_DIRECT", "force"), hier.WithSetting("HIER_NET", net))
		if err != nil || e.Levels.Name+" "+e.Transport.Name != want {
			t.Errorf("HIER_NET=%s: want %s: %v\n%v", net, want, err, e)
		}
	}
}
