package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/hiercoll/hiercoll/ddp"
	"github.com/hiercoll/hiercoll/hier"
)

func train(ctx context.Context, c *hier.Comm, s settings) (err error) {
	training, testing, err := load(s.data)
	if err != nil {
		return err
	}
	s.Samples, s.Inputs = len(training), len(training[0].pixels)
	st := newState(s.recipe)
	if err := st.resume(ctx, c, s.checkpoint); err != nil {
		return err
	}
	var opts []ddp.Option
	if s.BFloat16 {
		opts = append(opts, ddp.WithBFloat16())
	}
	model, err := ddp.New(ctx, c, st.Params, opts...)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			c.Abort(err) // so that the other ranks learn why
		}
		err = errors.Join(err, model.Close())
	}()

	began, stepsInEpoch := time.Now(), (s.Samples+s.Batch-1)/s.Batch
	var order []int
	for last := s.epochs * stepsInEpoch; st.Step < last; {
		// All ranks shuffle alike, and each takes its share of the batch.
		if order == nil || st.Step%stepsInEpoch == 0 {
			order = rand.New(rand.NewPCG(uint64(st.Step/stepsInEpoch), 0)).Perm(s.Samples)
		}
		var batch []sample
		for _, i := range share(c, order[st.Step%stepsInEpoch*s.Batch:], s.Batch) {
			batch = append(batch, training[i])
		}
		loss, err := st.step(ctx, c, model, batch)
		if err != nil {
			return err
		}
		if c.Rank() == 0 && (st.Step == 1 || st.Step%s.logEvery == 0) {
			fmt.Printf("step %d of %d: loss %.6f\n", st.Step, last, loss)
		}
		if c.Rank() == 0 && s.checkpoint != "" && (st.Step%s.checkpointEvery == 0 || st.Step == last) {
			if err := st.save(s.checkpoint); err != nil {
				return err
			}
		}
	}
	return report(ctx, c, st, testing, time.Since(began))
}

// share is this rank's part of the first count items.
func share[T any](c *hier.Comm, items []T, count int) []T {
	count = min(count, len(items))
	return items[count*c.Rank()/c.Size() : count*(c.Rank()+1)/c.Size()]
}

// step takes one step of gradient descent, and returns the mean loss over all ranks' samples.
func (st *state) step(ctx context.Context, c *hier.Comm, model *ddp.Model, batch []sample) (float64, error) {
	model.ZeroGrad()
	pass := st.Params.forward(batch)
	loss := []float64{pass.loss}
	summing := hier.StartAllreduce(ctx, c, loss, loss, hier.Sum)
	err := st.Params.backward(pass, model.Grad, func(param int) error { return model.Ready(ctx, param) })
	if err != nil {
		return 0, err
	}
	samples, err := model.Finish(ctx, len(batch))
	if err != nil {
		return 0, err
	}
	if err := summing.Wait(); err != nil {
		return 0, err
	}
	if math.IsNaN(loss[0]) {
		return 0, errors.New("the loss is not a number: lower --rate")
	}
	const momentum = 0.9
	for i, param := range st.Params {
		for j, gradient := range model.Grad(i) {
			st.Velocity[i][j] = momentum*st.Velocity[i][j] + gradient
			param[j] -= float32(st.Recipe.Rate) * st.Velocity[i][j]
		}
	}
	st.Step++
	return loss[0] / float64(samples), nil
}

func report(ctx context.Context, c *hier.Comm, st *state, testing []sample, took time.Duration) error {
	right := []int{st.Params.forward(share(c, testing, len(testing))).right}
	if err := hier.Allreduce(ctx, c, right, right, hier.Sum); err != nil {
		return err
	}
	if c.Rank() == 0 {
		fmt.Printf("accuracy %.1f%% on %d test samples, after %.1f s on %d rank(s)\n",
			100*float64(right[0])/float64(len(testing)), len(testing), took.Seconds(), c.Size())
	}
	hash := sha256.New()
	for _, param := range st.Params {
		_ = binary.Write(hash, binary.LittleEndian, param) // a hash takes all
	}
	fmt.Printf("rank %d has weights %.8x\n", c.Rank(), hash.Sum(nil))
	return nil
}
