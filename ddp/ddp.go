// Package ddp keeps a model's replicas in step, for data-parallel training.
//
// Register the parameters once with [New]. In each step, call [Model.ZeroGrad], add
// each sample's gradient to [Model.Grad], and call [Model.Finish]. The gradient of
// a batch's mean loss must first be multiplied by the batch's size.
//
// Gradients travel in buckets. Call [Model.Ready] as the backward pass finishes
// with each parameter, and a bucket starts while the pass goes on.
//
// With [WithRecovery], training outlives its ranks: see [Model.Recover] and [Model.Grow].
package ddp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/elastic"
)

// defaultBucketBytes is large enough that latency does not count, and small enough to start early.
const defaultBucketBytes = 4 << 20

// An Option changes how gradients travel, or what survives a failure. All ranks must give the same.
type Option func(*options)

type options struct {
	bucketBytes int
	settings    []hier.Option // of the model's communicator
	step        *int          // nil unless the model can recover
	state       []stateItem
}

// WithBucketBytes sets the size at which a bucket is full. The default is 4 MiB. No parameter is divided.
func WithBucketBytes(bytes int) Option { return func(o *options) { o.bucketBytes = bytes } }

// WithBFloat16 sends gradients between nodes as bfloat16, which halves the traffic and keeps 8 bits of precision.
// It gives the model's communicator [hier.WithCompression], so a node still sums exactly, as do buckets of under 64 KiB.
// It overrides the job's HIER_COMPRESS.
func WithBFloat16() Option {
	return func(o *options) { o.settings = append(o.settings, hier.WithCompression("bf16")) }
}

// A Model is one rank's gradients. One goroutine may use it at a time.
type Model struct {
	options options
	params  [][]float32
	// parent is the communicator that the program uses, and comm the model's own copy.
	parent, comm *hier.Comm
	hasState     bool // it has the job's weights and state; at the start only rank 0 does

	memory  []float32
	grads   [][]float32
	buckets []bucket

	bucketOf []int
	ready    []bool
	started  int // buckets
}

// New registers a model's parameters, in the order of the forward pass, and
// overwrites them with rank 0's. Only [Model.Recover] and [Model.Grow] touch
// them after that. Every rank must call it, with the same shapes.
//
// The model has a communicator of its own, so c stays free for other calls.
// Aborting the world ends its calls too.
//
// On a rank that has just joined a running job, New pairs with the others' Recover or Grow, and brings their
// weights and state. So it must be that rank's first collective call. If it has to recover on the way, c is replaced: see [Model.Comm].
func New(ctx context.Context, c *hier.Comm, params [][]float32, opts ...Option) (*Model, error) {
	m := &Model{options: options{bucketBytes: defaultBucketBytes}, params: slices.Clone(params), parent: c, hasState: c.Rank() == 0}
	for _, opt := range opts {
		opt(&m.options)
	}
	err := m.setUp(ctx)
	if m.options.step != nil && elastic.IsLoss(err) {
		err = m.recover(ctx)
	}
	if err != nil && m.parent != c { // the program could not close it
		err = errors.Join(err, m.parent.Close())
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("ddp: %w", err), m.Close())
	}
	return m, nil
}

// setUp gives the model a communicator and gradients, and all ranks one state.
func (m *Model) setUp(ctx context.Context) (err error) {
	if m.comm, err = m.parent.Dup(ctx, m.options.settings...); errors.Is(err, hier.ErrInvalid) && m.options.settings != nil {
		return fmt.Errorf("WithBFloat16 sets HIER_COMPRESS=bf16: %w", err)
	} else if err != nil {
		return err
	}
	m.comm.SetName("ddp")
	if m.options.bucketBytes < 1 {
		return m.misuse("a bucket of %d bytes holds nothing: give a positive size", m.options.bucketBytes)
	}
	if err := m.synchronize(ctx); err != nil {
		return err
	}
	total := 0
	for _, param := range m.params {
		total += len(param)
	}
	if m.memory, err = hier.Alloc[float32](ctx, m.comm, total); err != nil {
		return err
	}
	m.fillBuckets(m.params, m.options.bucketBytes)
	return nil
}

// misuse breaks the model on all ranks, which would otherwise wait for this one.
func (m *Model) misuse(format string, args ...any) error {
	err := fmt.Errorf("%w: %s", hier.ErrInvalid, fmt.Sprintf(format, args...))
	m.comm.Abort(err)
	return err
}

// Grad is the gradient of a parameter, which has its length. It is the same slice
// until Close, Recover or Grow. Between Ready and the end of Finish it must not be touched.
func (m *Model) Grad(param int) []float32 { return m.grads[param] }

// ZeroGrad clears the gradients, for the next step.
func (m *Model) ZeroGrad() { clear(m.memory) }

// Ready says that a parameter's gradient is final for this step. To accumulate
// over several batches, call it only in the last. The context must last until Finish returns.
//
// Ranks may call it in different orders, and need not call it for a parameter
// that they did not use.
func (m *Model) Ready(ctx context.Context, param int) error {
	switch {
	case param < 0 || param >= len(m.ready):
		return fmt.Errorf("ddp: Ready: %w", m.misuse("there is no parameter %d: the model has %d, or is closed", param, len(m.ready)))
	case m.ready[param]:
		return fmt.Errorf("ddp: Ready: %w", m.misuse("parameter %d is ready twice in one step: call Ready only in the last batch before Finish", param))
	}
	m.ready[param] = true
	m.buckets[m.bucketOf[param]].waiting--
	// Buckets start in one order on all ranks, whatever order they fill in.
	for m.started < len(m.buckets) && m.buckets[m.started].waiting == 0 {
		m.startNext(ctx)
	}
	return nil
}

// Finish ends a step in which this rank added up the gradients of so many
// samples, which may be none. Each gradient is then the mean over all ranks'
// samples, whose number it returns. With none at all, it is the sum.
func (m *Model) Finish(ctx context.Context, samples int) (total int, err error) {
	if samples < 0 {
		err = m.misuse("%d is not a number of samples: give 0 or more", samples)
	}
	for m.started < len(m.buckets) {
		m.startNext(ctx)
	}
	count := []int{samples}
	countErr := hier.Allreduce(ctx, m.comm, count, count, hier.Sum)
	if err == nil {
		err = countErr // it ran after every bucket, and keeps the first failure
	}
	m.started = 0
	clear(m.ready)
	for i := range m.buckets {
		m.buckets[i].waiting = m.buckets[i].params
	}
	if err != nil {
		return 0, fmt.Errorf("ddp: Finish: %w", err)
	}
	m.average(count[0])
	return count[0], nil
}

// Stats is what this rank has done for the model since New, or since the ranks last changed.
// Unlike the other methods, it may be called from another goroutine, except during Recover, Grow and Close.
func (m *Model) Stats() hier.Stats { return m.comm.Stats() }

// Close releases the model, and its gradients with it. It leaves [Model.Comm] open.
func (m *Model) Close() error {
	m.options.step = nil
	return m.release()
}

// release undoes setUp.
func (m *Model) release() error {
	err := errors.Join(m.comm.Close(), hier.Free(m.memory))
	*m = Model{options: m.options, params: m.params, parent: m.parent, comm: m.comm, hasState: m.hasState}
	return err
}
