package hier_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
)

// onRanks stands in for `hiercoll run --layout LAYOUT`, and prints what rank 0 returns.
func onRanks(layout string, rank func(context.Context, *hier.Comm) (any, error)) {
	errs, err := hiertest.Errors(context.Background(), layout, func(ctx context.Context, c *hier.Comm) error {
		result, err := rank(ctx, c)
		if c.Rank() == 0 {
			fmt.Println(result)
		}
		return err
	})
	if err := errors.Join(append(errs, err)...); err != nil {
		log.Fatal(err)
	}
}

func ExampleInit() {
	c, err := hier.Init(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Printf("rank %d of %d\n", c.Rank(), c.Size())
	// Output: rank 0 of 1
}

func ExampleAllreduce() {
	onRanks("2x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		gradient := []float32{float32(c.Rank()), 10}
		return gradient, hier.Allreduce(ctx, c, gradient, gradient, hier.Avg)
	})
	// Output: [1.5 10]
}

func ExampleReduce() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		slowest := make([]int, 1)
		return slowest, hier.Reduce(ctx, c, slowest, []int{10 * c.Rank()}, hier.Max, 0)
	})
	// Output: [20]
}

func ExampleBcast() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		seed := []uint64{uint64(40 + c.Rank())}
		return seed, hier.Bcast(ctx, c, seed, 2)
	})
	// Output: [42]
}

func ExampleAllgather() {
	onRanks("2,1", func(ctx context.Context, c *hier.Comm) (any, error) {
		localRanks := make([]int, c.Size())
		return localRanks, hier.Allgather(ctx, c, localRanks, []int{c.LocalRank()})
	})
	// Output: [0 1 0]
}

func ExampleReduceScatter() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		shard := make([]int, 2)
		return shard, hier.ReduceScatter(ctx, c, shard, []int{1, 2, 3, 4}, hier.Sum)
	})
	// Output: [2 4]
}

func ExampleBarrier() {
	onRanks("4", func(ctx context.Context, c *hier.Comm) (any, error) { return "all are here", hier.Barrier(ctx, c) })
	// Output: all are here
}

func ExampleAlloc() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		gradient, err := hier.Alloc[float32](ctx, c, 1<<20)
		if err != nil {
			return nil, err
		}
		gradient[0] = 1
		err = hier.Allreduce(ctx, c, gradient, gradient, hier.Sum)
		first := gradient[0]
		return first, errors.Join(err, hier.Free(gradient))
	})
	// Output: 2
}

func ExampleStartAllreduce() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		loss := []float64{0.25}
		request := hier.StartAllreduce(ctx, c, loss, loss, hier.Sum)
		// Other work goes here, and leaves loss alone.
		return loss, request.Wait()
	})
	// Output: [0.5]
}

func ExampleComm_Split() {
	onRanks("5", func(ctx context.Context, c *hier.Comm) (any, error) {
		sameParity, err := c.Split(ctx, c.Rank()%2, 0)
		return sameParity.Size(), err
	})
	// Output: 3
}

func ExampleComm_SplitType() {
	onRanks("2x3", func(ctx context.Context, c *hier.Comm) (any, error) {
		leaders, err := c.SplitType(ctx, hier.Leaders)
		return fmt.Sprint(leaders.Size(), " nodes"), err
	})
	// Output: 2 nodes
}

func ExampleComm_Explain() {
	onRanks("2x2", func(ctx context.Context, world *hier.Comm) (any, error) {
		c, err := world.Dup(ctx, hier.WithAlgorithm("allreduce", "ring"))
		if err != nil {
			return nil, err
		}
		values := make([]float32, 1000)
		if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil {
			return nil, err
		}
		explanation, err := c.Explain(c.Stats().Last)
		if err != nil {
			return nil, err
		}
		return explanation.Algorithm, nil
	})
	// Output: {ring a setting forces it}
}

func ExampleComm_Abort() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		if c.Rank() == 1 {
			c.Abort(errors.New("out of data"))
		}
		err := hier.Barrier(ctx, c)
		culprit, _ := errors.AsType[*hier.RankError](err)
		return fmt.Sprint(culprit.Rank, errors.Is(err, hier.ErrPeerFailed), "\n", err), nil
	})
	// Output:
	// 1 true
	// hier: Barrier: rank 1: aborted: out of data
}

func ExamplePredict() {
	explanation, err := hier.Predict("6x4", hier.Call{Collective: "allreduce", Count: 40_000_000})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(explanation.Levels.Name, explanation.Algorithm.Name, explanation.Nodes[1].Leaders)
	// Output: node, network ring [4 5 6 7]
}

func ExampleFromFloat32() {
	halves := make([]hier.BFloat16, 2)
	hier.FromFloat32(halves, []float32{1, 3.14159})
	fmt.Println(halves)
	// Output: [1 3.140625]
}
