package gpuipc

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
)

// Alloc returns n zeroed elements on the GPU that the node's other ranks map too,
// so that collectives on them, or on any part, copy nothing.
//
// Alloc is collective: every rank calls it, with the same n. It takes memory in
// multiples of 2 MiB, which is valid until [Free] or Close.
func Alloc[T hier.Number](ctx context.Context, c *Comm, n int) (buf Buffer[T], err error) {
	base, err := c.core().Alloc(ctx, Buffer[T]{count: n}.span())
	if err != nil {
		return buf, front.Error(err)
	}
	return Buffer[T]{uintptr(base), n}, nil
}

// Free releases memory from [Alloc], given the buffer that Alloc returned. It is
// collective, since the others must unmap the memory first. It waits for the
// collectives and messages queued so far. The program's own work on the memory must
// be done, and its sends and receives there must have returned.
func Free[T hier.Number](ctx context.Context, c *Comm, buf Buffer[T]) error {
	return front.Error(c.core().Free(ctx, buf.span()))
}

// Register lets the node's other ranks map the allocation that holds the
// program's own buf, so that collectives on any part of it copy nothing. Memory
// that is not registered works too, through a staging buffer on the GPU.
//
// Register is collective: every rank calls it, with any buffer or an empty one.
// The driver forbids freeing memory that is mapped elsewhere, so call [Unregister]
// first. Memory that cannot be mapped stays staged, and the log says why: that is
// managed, pool and VMM memory, and allocations under 2 MiB.
func Register[T hier.Number](ctx context.Context, c *Comm, buf Buffer[T]) error {
	return front.Error(c.core().Register(ctx, buf.span()))
}

// Unregister undoes one [Register] of the same allocation. It is collective, and
// waits as [Free] does. After the last, the memory may be freed.
func Unregister[T hier.Number](ctx context.Context, c *Comm, buf Buffer[T]) error {
	return front.Error(c.core().Unregister(ctx, buf.span()))
}
