package memory

import (
	"context"
	"slices"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/shm"
)

// Share returns n read-only elements that each node holds once. The node's first rank calls fill on them.
func Share(ctx context.Context, c Communicator, t kernel.Type, n int, fill func([]byte) error) ([]byte, error) {
	count := func() (int, error) { return n, nil }
	return share(ctx, c, call.Signature{Kind: call.Share, Type: t, Count: int64(n)}, count, func(data []byte) error {
		path := c.Path()
		if path.LocalRank == 0 {
			if err := fill(data); err != nil {
				return fault.New(fault.Aborted, path.Rank, "filling the shared data: %w", err)
			}
		}
		if err := step.Barrier(c.Steps()); err != nil || path.Settings.SHM {
			return err
		}
		return path.Engine.CopyAmong(path.NodeRanks, data)
	})
}

// ShareFrom is like Share, but fills the memory with a copy of root's src.
func ShareFrom(ctx context.Context, c Communicator, t kernel.Type, src []byte, root int) ([]byte, error) {
	bcast := func(buffer []byte, bytes int) error {
		return c.Steps().Step(call.Signature{Kind: call.Bcast, Type: kernel.Uint8, Root: int16(root), Count: int64(bytes)}, buffer, buffer)
	}
	count := func() (int, error) {
		if path := c.Path(); root < 0 || root >= path.Size() {
			return 0, fault.New(fault.Invalid, path.Rank, "%w", call.BadRoot(root, path.Size()))
		}
		length := []int64{int64(t.Count(len(src)))}
		err := bcast(raw.Bytes(length), 8)
		return int(length[0]), err
	}
	return share(ctx, c, call.Signature{Kind: call.ShareFrom, Type: t, Root: int16(root)}, count, func(data []byte) error {
		if rank, holders := c.Path().Rank, holders(c.Path()); rank == root {
			copy(data, src)
		} else if holders[0] != rank || slices.Contains(holders, root) {
			return bcast(nil, len(data)) // another rank of this node fills the memory
		}
		return bcast(data, len(data))
	})
}

// holders lists the ranks that map the same copy of shared data as this rank, including this rank.
func holders(path *setup.Path) []int {
	if path.Settings.SHM {
		return path.NodeRanks
	}
	return []int{path.Rank}
}

// share implements Share and ShareFrom. The count function returns the number of elements.
func share(ctx context.Context, c Communicator, s call.Signature, count func() (int, error), fill func([]byte) error) (data []byte, err error) {
	var mapping mmap.MMap
	hasSucceeded := false
	defer func() { data = keepIf(hasSucceeded, data, mapping) }() // fill may panic
	err = c.Do(ctx, s.Kind, func() error {
		steps, path := c.Steps(), c.Path()
		steps.Sign(s)
		n, err := count()
		if err != nil {
			return err
		}
		if err := checkRoom(path, s.Type, n, len(path.NodeRanks)/len(holders(path)), "the shared data needs %d MiB on this node"); err != nil {
			return err
		}
		if err := step.Barrier(steps); err != nil {
			return err
		}
		if err := step.Await(steps, func(w *step.Work) (err error) {
			mapping, err = mapOneCopy(w, path, wholePages(n*s.Type.Size()))
			return err
		}); err != nil {
			return err
		}
		data = mapping[: n*s.Type.Size() : n*s.Type.Size()]
		if err := fill(data); err != nil {
			return err
		}
		if err := step.Barrier(steps); err != nil || n == 0 {
			return err
		}
		if err := sys.MakeReadOnly(mapping); err != nil {
			return err
		}
		shm.Register(0, nil, data, func() error { return shm.Unmap(mapping) }) // as private memory, which no collective uses in place
		return nil
	})
	hasSucceeded = err == nil
	return data, err
}

// mapOneCopy maps the one copy of the data that the holders share.
func mapOneCopy(w *step.Work, path *setup.Path, bytes int) (mmap.MMap, error) {
	holders := holders(path)
	switch {
	case bytes == 0:
		return nil, nil
	case len(holders) == 1:
		return mapPrivate(w, bytes)
	}
	_, fds, err := path.Group.ShareMemfd(w, holders, "hiercoll-share", bytes, 0)
	if err != nil {
		return nil, err
	}
	// Each holder reserves a part, so the pages are spread over the NUMA nodes that will read them.
	part := bytes / len(holders)
	return mapShared(w, fds[0], bytes, part*slices.Index(holders, path.Rank), part)
}
