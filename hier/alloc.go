package hier

import (
	"context"
	"fmt"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/shm"
)

// maxBytes bounds a buffer: it is the most that a process can address.
const maxBytes = 1 << 47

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
	var buffer []byte
	err := c.call(ctx, call.Alloc, func() (err error) {
		buffer, err = c.alloc(typeOf[T](), n)
		return err
	})
	return raw.As[T](buffer), err
}

// Free releases memory from [Alloc], given the slice that Alloc returned or any
// that starts there. It waits for no other rank. The memory must not be used again.
func Free[T Number](buf []T) error {
	if cap(buf) == 0 {
		return nil
	}
	found, err := shm.Release(raw.Bytes(buf[:1]))
	if err != nil {
		return fmt.Errorf("hier: Free: %w", err)
	}
	if !found {
		return invalid("Free", "the slice is not from Alloc, does not start where that one did, or is freed already")
	}
	return nil
}

func (c *Comm) alloc(t kernel.Type, n int) ([]byte, error) {
	if n < 0 || int64(n) > maxBytes/int64(t.Size())/int64(c.localSize) {
		return nil, c.invalid("%d is not a usable number of %v elements: use 0 or more, and no more than memory holds", n, t)
	}
	// Going ahead would not fail: the kernel would kill some process.
	bytes := n * t.Size()
	if need, have := int64(bytes)*int64(c.localSize), host.MemoryAvailable(); need > have {
		return nil, fault.New(fault.System, c.rank, "this node's ranks ask for %d MiB together, and it has %d MiB available; "+
			"allocate less, or free some memory", need>>20, have>>20)
	}
	if err := c.exchange(call.Signature{Kind: call.Alloc, Type: t, Count: int64(n)}, nil, nil); err != nil {
		return nil, err
	}
	if n == 0 {
		return []byte{}, nil
	}

	var id uint64
	var mapping mmap.MMap
	var private *sys.CopyOnWrite
	ranks, index, part := c.levels.node.Ranks, c.levels.node.Index(), shm.PartBytes(bytes)
	err := c.setUp(call.Alloc, func(ctx context.Context) (err error) {
		var fds []sys.FD
		if len(ranks) == 1 {
			mapping, err = shm.MapPrivate(part)
		} else if id, fds, err = c.shareMemfd(ctx, ranks, "hiercoll-alloc", part*len(ranks), 0); err == nil {
			if private, err = sys.MapCopyOnWrite(fds[0], part*index, part); err != nil {
				fds[0].Close()
				return err
			}
			mapping, err = c.mapShared(ctx, fds[0], part*len(ranks), part*index, part)
		}
		return err
	})
	if err != nil {
		private.Unmap()
		if mapping != nil {
			_ = mapping.Unmap() // the first error says more
		}
		return nil, err
	}
	own := mapping[part*index:][:bytes:bytes]
	c.levels.node.Register(id, mapping, own, private)
	return own, nil
}
