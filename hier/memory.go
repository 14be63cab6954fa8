package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/memory"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Alloc returns n zeroed elements that the node's other ranks map too, so that
// collectives on them, or on any part, read and write them in place. With shared
// memory off it returns ordinary memory.
//
// Alloc is collective: every rank calls it, with the same n. The memory is valid
// until [Free], even after Close.
//
// No peer writes to it once a call has returned, with an error too. If a call fails while
// a peer is stopped in the middle of writing, this rank's part moves to private pages at
// the same address. It keeps its contents, and later calls treat it as ordinary memory.
func Alloc[T Number](ctx context.Context, c *Comm, n int) ([]T, error) {
	buffer, err := memory.Alloc(ctx, c.core(), typeOf[T](), n)
	return raw.As[T](buffer), front.Error(err)
}

// Free releases memory from [Alloc], given the slice that Alloc returned or any
// that starts there. It waits for no other rank. The memory must not be used again.
func Free[T Number](buf []T) error {
	if cap(buf) == 0 {
		return nil
	}
	return front.Error(memory.Free(raw.Bytes(buf[:1])))
}

// Share returns n elements that each node holds once. On each node, the rank with
// LocalRank 0 calls fill on zeroed memory, and then all its ranks map that memory
// read-only: a write ends the process. With shared memory off, each rank gets a copy.
//
// Share is collective, and an error from fill fails it on every rank. Fill must not
// use the communicator, and the other ranks wait HIER_TIMEOUT for it at most. The
// memory is valid until [Free], even after Close.
func Share[T Number](ctx context.Context, c *Comm, n int, fill func(data []T) error) ([]T, error) {
	if fill == nil {
		return nil, front.Error(c.core().Refuse(ctx, call.Share, errNilFunction))
	}
	data, err := memory.Share(ctx, c.core(), typeOf[T](), n, func(data []byte) error { return fill(raw.As[T](data)) })
	return raw.As[T](data), front.Error(err)
}

// ShareFrom is [Share] of a copy of root's src, which crosses the network once for
// each node. The other ranks' src is ignored: they need not know its length.
func ShareFrom[T Number](ctx context.Context, c *Comm, src []T, root int) ([]T, error) {
	data, err := memory.ShareFrom(ctx, c.core(), typeOf[T](), raw.Bytes(src), root)
	return raw.As[T](data), front.Error(err)
}
