package ddp

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
)

// A bucket is the gradients of neighbouring parameters, which travel in one call.
type bucket struct {
	from, to int // in the model's memory
	params   int
	waiting  int // parameters that are not ready
}

// fillBuckets lays the gradients out last parameter first, as the backward pass meets them.
func (m *Model) fillBuckets(params [][]float32, bucketBytes int) {
	m.grads, m.bucketOf, m.ready = make([][]float32, len(params)), make([]int, len(params)), make([]bool, len(params))
	used := 0
	for i := len(params) - 1; i >= 0; i-- {
		if n := len(m.buckets); n == 0 || 4*(used-m.buckets[n-1].from) >= bucketBytes {
			m.buckets = append(m.buckets, bucket{from: used})
		}
		end := used + len(params[i])
		m.grads[i], m.bucketOf[i], used = m.memory[used:end:end], len(m.buckets)-1, end
		b := &m.buckets[len(m.buckets)-1]
		b.to, b.params, b.waiting = end, b.params+1, b.waiting+1
	}
}

// startNext starts the next bucket's Allreduce. Nothing waits for its request: calls run in
// order, so Finish's blocking Allreduce returns only after it.
func (m *Model) startNext(ctx context.Context) {
	b := m.buckets[m.started]
	m.started++
	grads := m.memory[b.from:b.to]
	hier.StartAllreduce(ctx, m.comm, grads, grads, hier.Sum)
}

func (m *Model) average(samples int) {
	scale := 1 / float32(max(1, samples))
	for i := range m.memory {
		m.memory[i] *= scale
	}
}
