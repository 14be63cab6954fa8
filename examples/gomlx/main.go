// Command gomlx trains a GoMLX model on several ranks, each of which takes a share of every batch.
//
//	hiercoll run --layout 2x2 ./examples/gomlx
//
// To train a model of your own, copy replica.go and give it your loss. This folder
// is a module of its own, so that hiercoll does not depend on GoMLX.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"math"
	"math/rand/v2"

	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/graph"
	mlctx "github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/layers"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"

	"github.com/hiercoll/hiercoll/hier"
)

const (
	steps     = 600
	batchSize = 128 // over all ranks
	logEvery  = 100
)

func main() {
	log.SetFlags(0)
	if err := run(context.Background()); err != nil {
		log.Fatal("gomlx: ", err)
	}
}

func run(ctx context.Context) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	if err = train(ctx, c); err != nil {
		c.Abort(err) // so that the other ranks learn why
	}
	return errors.Join(err, c.Close())
}

// squaredError is the model and its loss. It is a sum, not a mean: ddp divides by all ranks' samples.
func squaredError(vars *mlctx.Context, inputs, labels *graph.Node) *graph.Node {
	hidden := graph.Tanh(layers.DenseWithBias(vars.In("hidden"), inputs, 32))
	outputs := layers.DenseWithBias(vars.In("output"), hidden, 1)
	return graph.ReduceAllSum(graph.Square(graph.Sub(outputs, labels)))
}

// batch makes up a step's samples of a curved surface, and returns this rank's share.
func batch(c *hier.Comm, step int) (inputs, labels [][]float32) {
	for i := c.Rank(); i < batchSize; i += c.Size() {
		random := rand.New(rand.NewPCG(uint64(step), uint64(i)))
		x, y := 2*random.Float64()-1, 2*random.Float64()-1
		inputs = append(inputs, []float32{float32(x), float32(y)})
		labels = append(labels, []float32{float32(math.Sin(3*x) + x*y)})
	}
	return inputs, labels
}

func train(ctx context.Context, c *hier.Comm) error {
	if c.Size() > batchSize {
		return fmt.Errorf("%d ranks cannot share a batch of %d samples: use fewer, or raise batchSize", c.Size(), batchSize)
	}
	backend, err := simplego.New("")
	if err != nil {
		return err
	}
	defer backend.Finalize()

	// Each rank has random numbers of its own, as dropout would need. All start from rank 0's weights.
	vars := mlctx.New()
	if err := vars.SetRNGStateFromSeed(int64(1 + c.Rank())); err != nil {
		return err
	}
	sgd := optimizers.StochasticGradientDescent().WithLearningRate(0.15).WithDecay(false)
	inputs, labels := batch(c, 0)
	r, err := newReplica(ctx, c, backend, vars, squaredError, sgd, inputs, labels)
	if err != nil {
		return err
	}
	for step := 1; step <= steps; step++ {
		inputs, labels = batch(c, step)
		loss, err := r.step(ctx, inputs, labels, len(inputs))
		if err != nil {
			return err
		}
		if c.Rank() == 0 && (step == 1 || step%logEvery == 0) {
			fmt.Printf("step %d of %d: loss %.6g\n", step, steps, loss)
		}
	}
	weights, err := r.weights()
	if err != nil {
		return err
	}
	fmt.Printf("rank %d has weights %.8x\n", c.Rank(), sha256.Sum256(fmt.Append(nil, weights)))
	return r.model.Close()
}
