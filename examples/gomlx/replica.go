package main

import (
	"context"
	"errors"

	"github.com/gomlx/gomlx/backends"
	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	mlctx "github.com/gomlx/gomlx/pkg/ml/context"

	"github.com/hiercoll/hiercoll/ddp"
	"github.com/hiercoll/hiercoll/hier"
)

// A lossFunc builds a float32 model, and returns the sum of its samples' losses.
type lossFunc func(vars *mlctx.Context, inputs, labels *graph.Node) *graph.Node

// An optimizer takes gradients from outside its graph, as GoMLX's Adam and SGD do.
type optimizer interface {
	UpdateGraphWithGradients(vars *mlctx.Context, grads []*graph.Node, lossType dtypes.DType)
}

// A replica is one rank's copy of a model. Its step is two graphs, between which
// ddp averages the gradients. Only trainable variables are kept in step.
type replica struct {
	comm             *hier.Comm
	model            *ddp.Model
	params           []*mlctx.Variable // in the order of their gradients
	backward, update *mlctx.Exec
}

// newReplica gives every rank the weights of rank 0. The batch only shows the model its shapes.
func newReplica(ctx context.Context, c *hier.Comm, backend backends.Backend, vars *mlctx.Context,
	loss lossFunc, opt optimizer, inputs, labels any) (r *replica, err error) {
	r = &replica{comm: c}
	r.backward, err = mlctx.NewExec(backend, vars, func(vars *mlctx.Context, inputs, labels *graph.Node) []*graph.Node {
		vars.SetTraining(inputs.Graph(), true)
		sum := loss(vars, inputs, labels)
		r.params = nil // a batch of another shape builds the graph again
		for v := range vars.IterVariables() {
			if v.Trainable && v.InUseByGraph(sum.Graph()) {
				r.params = append(r.params, v)
			}
		}
		return append([]*graph.Node{sum}, vars.BuildTrainableVariablesGradientsGraph(sum)...)
	})
	if err != nil {
		return nil, err
	}
	r.update, err = mlctx.NewExec(backend, vars, func(vars *mlctx.Context, grads []*graph.Node) {
		for _, param := range r.params {
			param.ValueGraph(grads[0].Graph()) // the optimizer skips variables that its graph has not read
		}
		opt.UpdateGraphWithGradients(vars, grads, dtypes.Float32)
	})
	if err != nil {
		return nil, err
	}

	// GoMLX makes the variables, and gives them values, in the first run.
	if _, err := r.backward.Exec(inputs, labels); err != nil {
		return nil, err
	}
	weights, err := r.weights()
	if err != nil {
		return nil, err
	}
	if r.model, err = ddp.New(ctx, c, weights); err != nil {
		return nil, err
	}
	for i, param := range r.params {
		if err := param.SetValue(r.tensor(i, weights[i])); err != nil {
			return nil, errors.Join(err, r.model.Close())
		}
	}
	return r, nil
}

// step trains on this rank's share of a batch, and returns the mean loss over all ranks' samples.
func (r *replica) step(ctx context.Context, inputs, labels any, samples int) (float32, error) {
	outputs, err := r.backward.Exec(inputs, labels)
	if err != nil {
		return 0, err
	}
	// The gradients come all at once, so Ready would gain nothing: Finish sends them.
	for i, grad := range outputs[1:] {
		if err := tensors.ConstFlatData(grad, func(flat []float32) { copy(r.model.Grad(i), flat) }); err != nil {
			return 0, err
		}
	}
	total, err := r.model.Finish(ctx, samples)
	if err != nil {
		return 0, err
	}
	means := make([]any, len(r.params))
	for i := range means {
		means[i] = r.tensor(i, r.model.Grad(i))
	}
	if _, err := r.update.Exec(means...); err != nil {
		return 0, err
	}
	loss := []float32{tensors.ToScalar[float32](outputs[0])}
	err = hier.Allreduce(ctx, r.comm, loss, loss, hier.Sum)
	return loss[0] / float32(total), err
}

// weights returns a copy of the parameters.
func (r *replica) weights() ([][]float32, error) {
	weights := make([][]float32, len(r.params))
	for i, param := range r.params {
		value, err := param.Value()
		if err != nil {
			return nil, err
		}
		if weights[i], err = tensors.CopyFlatData[float32](value); err != nil {
			return nil, err
		}
	}
	return weights, nil
}

// tensor copies values into a tensor with a parameter's shape.
func (r *replica) tensor(param int, values []float32) *tensors.Tensor {
	return tensors.FromFlatDataAndDimensions(values, r.params[param].Shape().Dimensions...)
}
