package hier

import (
	"context"
	"slices"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/shm"
)

// Share returns n elements that each node holds once. On each node, the rank with
// LocalRank 0 calls fill on zeroed memory, and then all its ranks map that memory
// read-only: a write ends the process. With shared memory off, each rank gets a copy.
//
// Share is collective, and an error from fill fails it on every rank. Fill must not
// use the communicator, and the other ranks wait HIER_TIMEOUT for it at most. The
// memory is valid until [Free], even after Close.
func Share[T Number](ctx context.Context, c *Comm, n int, fill func(data []T) error) ([]T, error) {
	data, err := c.share(ctx, call.Share, typeOf[T](), func() (int, error) {
		if fill == nil {
			return 0, c.invalid("the function is nil")
		}
		return n, nil
	}, func(data []byte) error {
		if c.localRank == 0 {
			if err := fill(raw.As[T](data)); err != nil {
				return fault.New(fault.Aborted, c.rank, "filling the shared data: %w", err)
			}
		}
		return c.copyWithinNode(data)
	})
	return raw.As[T](data), err
}

// ShareFrom is [Share] of a copy of root's src, which crosses the network once for
// each node. The other ranks' src is ignored: they need not know its length.
func ShareFrom[T Number](ctx context.Context, c *Comm, src []T, root int) ([]T, error) {
	s := call.Signature{Kind: call.Bcast, For: call.ShareFrom, Type: typeOf[T](), Root: int32(root)}
	bcast := func(dst, src []byte, bytes int) error {
		if s.Count = int64(s.Type.Count(bytes)); c.rank != root {
			src = nil
		}
		return c.exchange(s, dst, src)
	}
	data, err := c.share(ctx, call.ShareFrom, s.Type, func() (int, error) {
		if root < 0 || root >= c.Size() {
			return 0, c.invalid("%w", call.BadRoot(root, c.Size()))
		}
		length := []int64{int64(len(src)), 0} // whole elements of any type
		err := bcast(raw.Bytes(length), raw.Bytes(length), 16)
		return int(length[0]), err
	}, func(data []byte) error {
		if c.rank == root {
			copy(data, raw.Bytes(src))
		} else if holders := c.holders(); holders[0] != c.rank || slices.Contains(holders, root) {
			return bcast(nil, nil, len(data))
		}
		return bcast(data, data, len(data))
	})
	return raw.As[T](data), err
}

// holders are the ranks that hold one copy with this one.
func (c *Comm) holders() []int {
	return c.ranksWhere(func(rank int) bool {
		return rank == c.rank || c.settings.SHM && c.members[rank].Node == c.members[c.rank].Node
	})
}

// copyWithinNode gives the node's first rank's data to those that do not map it.
func (c *Comm) copyWithinNode(data []byte) error {
	if err := c.exchange(call.Signature{Kind: call.Share}, nil, nil); err != nil || c.settings.SHM {
		return err
	}
	d := c.dealer()
	for i, rank := range c.neighbours() {
		if c.localRank == 0 {
			d.send(rank, data)
		} else if i == 0 {
			d.recv(rank, data)
		}
	}
	return d.flush()
}

func (c *Comm) share(ctx context.Context, kind call.Kind, t kernel.Type, count func() (int, error), fill func([]byte) error) (data []byte, err error) {
	if err := c.enter(ctx, kind); err != nil {
		return nil, err
	}
	var mapping mmap.MMap
	err = errNoReturn
	defer func() { // even in a panic, or Close would wait for ever
		if err = c.leave(kind, err); err != nil && mapping != nil {
			_ = mapping.Unmap() // the first error says more
		}
	}()
	n, countErr := count()
	if countErr != nil {
		return nil, countErr
	}
	if err := c.mapOnce(kind, t, n, &mapping); err != nil {
		return nil, err
	}
	whole := []byte(mapping[: n*t.Size() : n*t.Size()])
	if err := fill(whole); err != nil {
		return nil, err
	}
	if err := c.exchange(call.Signature{Kind: kind}, nil, nil); err != nil || n == 0 {
		return []byte{}, err
	}
	if err := sys.MakeReadOnly(mapping); err != nil {
		return nil, err
	}
	shm.Register(0, nil, whole, mapping.Unmap) // as private memory, which no collective uses in place
	return whole, nil
}

// mapOnce maps the one copy of n elements that this rank's holders have.
func (c *Comm) mapOnce(kind call.Kind, t kernel.Type, n int, mapping *mmap.MMap) error {
	if n < 0 || int64(n) > maxBytes/int64(t.Size())/int64(c.localSize) {
		return c.invalid("%d is not a usable number of %v elements: use 0 or more, and no more than memory holds", n, t)
	}
	holders, bytes := c.holders(), shm.PartBytes(n*t.Size())
	if need, have := int64(bytes)*int64(c.localSize/len(holders)), host.MemoryAvailable(); need > have {
		return fault.New(fault.System, c.rank, "the shared data needs %d MiB on this node, which has %d MiB available; "+
			"share less, or free some memory", need>>20, have>>20)
	}
	if err := c.exchange(call.Signature{Kind: kind, Type: t, Count: int64(n)}, nil, nil); err != nil || n == 0 {
		return err
	}
	return c.setUp(kind, func(ctx context.Context) (err error) {
		if len(holders) == 1 {
			*mapping, err = shm.MapPrivate(bytes)
			return err
		}
		_, fds, err := c.shareMemfd(ctx, holders, "hiercoll-share", bytes, 0)
		if err == nil {
			// Each reserves a part, so the pages are spread over the NUMA nodes that will read them.
			i := slices.Index(holders, c.rank)
			from, to := bytes/len(holders)*i, bytes/len(holders)*(i+1)
			*mapping, err = c.mapShared(ctx, fds[0], bytes, from, to-from)
		}
		return err
	})
}
