// Package memory has the shared memory that programs ask for: Alloc's, which collectives
// use in place, and Share's, which each node holds once. Both outlast their communicator, until Free.
package memory

import (
	"context"
	"errors"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/shm"
)

// A Communicator is what this package needs of a comm.Comm.
type Communicator interface {
	Do(ctx context.Context, kind call.Kind, body func() error) error
	Steps() step.Call
	Path() *setup.Path
}

// Alloc returns n zeroed elements that the node's other ranks map too.
func Alloc(ctx context.Context, c Communicator, t kernel.Type, n int) (own []byte, err error) {
	var mapping mmap.MMap
	var private *sys.CopyOnWrite
	err = c.Do(ctx, call.Alloc, func() error {
		path := c.Path()
		if err := checkRoom(path, t, n, len(path.NodeRanks), "this node's ranks ask for %d MiB together"); err != nil {
			return err
		}
		if err := step.Compare(c.Steps(), call.Signature{Kind: call.Alloc, Type: t, Count: int64(n)}); err != nil || n == 0 {
			return err
		}
		var id uint64
		node, bytes := path.Engine.Node(), n*t.Size()
		part := wholePages(bytes)
		err := step.Await(c.Steps(), func(w *step.Work) (err error) {
			if len(node.Ranks) == 1 {
				mapping, err = mapPrivate(w, part)
				return err
			}
			var fds []sys.FD
			if id, fds, err = path.Group.ShareMemfd(w, node.Ranks, "hiercoll-alloc", part*len(node.Ranks), 0); err != nil {
				return err
			}
			if private, err = sys.MapCopyOnWrite(fds[0], part*node.Index(), part); err != nil {
				fds[0].Close()
				return err
			}
			mapping, err = mapShared(w, fds[0], part*len(node.Ranks), part*node.Index(), part)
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
	return keepIf(err == nil, own, mapping), err
}

// Free releases memory from Alloc or Share that starts where buffer does.
func Free(buffer []byte) error {
	found, err := shm.Release(buffer)
	if err == nil && !found {
		return fault.BadArgument(call.Free, errors.New("the slice is not from Alloc, does not start where that one did, or is freed already"))
	}
	return fault.InCall(call.Free, err)
}
