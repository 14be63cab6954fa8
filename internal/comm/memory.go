package comm

import (
	"context"
	"errors"
	"os"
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

// Alloc returns n zeroed elements that the node's other ranks map too.
func (c *Comm) Alloc(ctx context.Context, t kernel.Type, n int) (own []byte, err error) {
	var mapping mmap.MMap
	var private *sys.CopyOnWrite
	err = c.Do(ctx, call.Alloc, func() error {
		if err := c.checkMemory(t, n, c.localSize, "this node's ranks ask for %d MiB together"); err != nil {
			return err
		}
		if err := c.Compare(call.Signature{Kind: call.Alloc, Type: t, Count: int64(n)}); err != nil || n == 0 {
			return err
		}
		var id uint64
		node, bytes := c.engine.Node(), n*t.Size()
		part := wholePages(bytes)
		err := c.setUp(func(ctx *setUpContext) (err error) {
			if len(node.Ranks) == 1 {
				mapping, err = ctx.mapPrivate(part)
				return err
			}
			var fds []sys.FD
			if id, fds, err = c.shareMemfd(ctx, node.Ranks, "hiercoll-alloc", part*len(node.Ranks), 0); err != nil {
				return err
			}
			if private, err = sys.MapCopyOnWrite(fds[0], part*node.Index(), part); err != nil {
				fds[0].Close()
				return err
			}
			mapping, err = ctx.mapShared(fds[0], part*len(node.Ranks), part*node.Index(), part)
			return err
		})
		if err == nil {
			own = mapping[part*node.Index():][:bytes:bytes]
			node.Register(id, mapping, own, private)
		}
		return err
	})
	if err != nil {
		private.Unmap()
	}
	return keepUnlessFailed(own, mapping, err)
}

// keepUnlessFailed returns data, which lies in mapping, or else unmaps that.
func keepUnlessFailed(data []byte, mapping mmap.MMap, err error) ([]byte, error) {
	switch {
	case err != nil && mapping != nil:
		_ = mapping.Unmap() // the first error says more
	case err == nil && len(data) == 0:
		return []byte{}, nil
	case err == nil:
		return data, nil
	}
	return nil, err
}

func wholePages(bytes int) int { return (bytes + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// checkMemory refuses so many copies of n elements at once if the node lacks
// the memory, and not only once most is taken. The complaint takes their size in MiB.
func (c *Comm) checkMemory(t kernel.Type, n, copies int, complaint string) error {
	if err := call.CheckCount(n, t, c.localSize); err != nil {
		return c.Invalid(err)
	}
	need := int64(n*t.Size()) * int64(copies)
	if err := host.CheckMemory(need); err != nil {
		return fault.New(fault.System, c.rank, complaint+", and %w", need>>20, err)
	}
	return nil
}

// Free releases memory from Alloc or Share that starts where buffer does.
func Free(buffer []byte) error {
	found, err := shm.Release(buffer)
	if err == nil && !found {
		return LocalError(call.Free, errors.New("the slice is not from Alloc, does not start where that one did, or is freed already"))
	}
	return fault.InCall("hier", call.Free, err)
}

// Share returns n read-only elements that each node holds once. The node's first rank calls fill on them.
func (c *Comm) Share(ctx context.Context, t kernel.Type, n int, fill func([]byte) error) ([]byte, error) {
	count := func() (int, error) { return n, nil }
	return c.share(ctx, call.Signature{Kind: call.Share, Type: t, Count: int64(n)}, count, func(data []byte) error {
		if c.localRank == 0 {
			if err := fill(data); err != nil {
				return fault.New(fault.Aborted, c.rank, "filling the shared data: %w", err)
			}
		}
		if err := c.Barrier(); err != nil || c.settings.SHM {
			return err
		}
		return c.engine.CopyAmong(c.NodeRanks(), data)
	})
}

// ShareFrom is Share of a copy of root's src.
func (c *Comm) ShareFrom(ctx context.Context, t kernel.Type, src []byte, root int) ([]byte, error) {
	if root < 0 || root >= c.Size() {
		return nil, c.Refuse(ctx, call.ShareFrom, call.BadRoot(root, c.Size()))
	}
	bcast := func(buffer []byte, bytes int) error {
		return c.step(call.Signature{Kind: call.Bcast, Type: kernel.Uint8, Root: int32(root), Count: int64(bytes)}, buffer, buffer)
	}
	count := func() (int, error) {
		length := []int64{int64(t.Count(len(src)))}
		err := bcast(raw.Bytes(length), 8)
		return int(length[0]), err
	}
	return c.share(ctx, call.Signature{Kind: call.ShareFrom, Type: t, Root: int32(root)}, count, func(data []byte) error {
		if c.rank == root {
			copy(data, src)
		} else if holders := c.holders(); holders[0] != c.rank || slices.Contains(holders, root) {
			return bcast(nil, len(data)) // another rank of this node fills the memory
		}
		return bcast(data, len(data))
	})
}

// holders are the ranks that hold one copy of shared data with this one.
func (c *Comm) holders() []int {
	if c.settings.SHM {
		return c.NodeRanks()
	}
	return []int{c.rank}
}

// share is the call of Share and ShareFrom. Count gives the number of elements.
func (c *Comm) share(ctx context.Context, s call.Signature, count func() (int, error), fill func([]byte) error) (data []byte, err error) {
	var mapping mmap.MMap
	err = errPanicked
	defer func() { data, err = keepUnlessFailed(data, mapping, err) }()
	err = c.Do(ctx, s.Kind, func() error {
		c.monitor.signature = s
		n, err := count()
		if err != nil {
			return err
		}
		holders := c.holders()
		if err := c.checkMemory(s.Type, n, c.localSize/len(holders), "the shared data needs %d MiB on this node"); err != nil {
			return err
		}
		if err := c.Barrier(); err != nil {
			return err
		}
		if err := c.setUp(func(ctx *setUpContext) (err error) {
			mapping, err = c.mapOneCopy(ctx, holders, wholePages(n*s.Type.Size()))
			return err
		}); err != nil {
			return err
		}
		data = mapping[: n*s.Type.Size() : n*s.Type.Size()]
		if err := fill(data); err != nil {
			return err
		}
		if err := c.Barrier(); err != nil || n == 0 {
			return err
		}
		if err := sys.MakeReadOnly(mapping); err != nil {
			return err
		}
		shm.Register(0, nil, data, mapping.Unmap) // as private memory, which no collective uses in place
		return nil
	})
	return data, err
}

// mapOneCopy maps the memory that some ranks of a node hold together.
func (c *Comm) mapOneCopy(ctx *setUpContext, holders []int, bytes int) (mmap.MMap, error) {
	switch {
	case bytes == 0:
		return nil, nil
	case len(holders) == 1:
		return ctx.mapPrivate(bytes)
	}
	_, fds, err := c.shareMemfd(ctx, holders, "hiercoll-share", bytes, 0)
	if err != nil {
		return nil, err
	}
	// Each reserves a part, so the pages are spread over the NUMA nodes that will read them.
	part := bytes / len(holders)
	return ctx.mapShared(fds[0], bytes, part*slices.Index(holders, c.rank), part)
}
