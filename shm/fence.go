package shm

import (
	"errors"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
)

// In a call on memory from Alloc, peers read and write this rank's buffers directly. A rank
// whose call fails must stop them before it returns, because its program may reuse the memory:
//
//	a peer, for each chunk               the rank that fails
//	  sets its own flag, accessing         sets the node's flag, failed
//	  gives up if failed is set            waits until no peer is accessing
//	  reads and writes the buffers         returns
//	  clears accessing
//
// Each side writes its flag before it reads the other's, so at least one sees the other.

const (
	// fenceTimeout is how long a peer may take over one chunk before it counts as stopped.
	fenceTimeout = 500 * time.Millisecond
	fencePoll    = 50 * time.Microsecond
)

var errUnshared = errors.New("while this call used memory from Alloc, another call on the same allocation failed " +
	"and took it out of shared memory; fill the buffer again, and repeat the call on a new communicator")

// access runs a phase of chunk k that may use the peers' buffers, and reports whether it is done.
// Once a rank of the node has failed it never is, and the notice of that failure ends the call.
func (n *Node) access(ph phase, k int, work func(*Node, int)) bool {
	if !n.shared.srcs && !n.shared.dsts {
		work(n, k)
		return n.pass(ph, k+1)
	}
	accessing := &n.flags[n.me].accessing
	accessing.Store(1)
	if n.header.failed.Load() == 0 {
		work(n, k)
	}
	accessing.Store(0)
	// A rank that gave up waiting for this one may have changed its input under it.
	return n.header.failed.Load() == 0 && n.pass(ph, k+1)
}

// fence ends the peers' access to this rank's buffers, after its call has failed with cause.
// If a peer is stopped in the middle of a chunk, the output moves to pages that it cannot reach.
func (n *Node) fence(cause error) error {
	n.header.failed.Store(1)
	if !n.shared.located || n.shared.dst == nil && n.shared.src == nil {
		return nil
	}
	f, _ := errors.AsType[*fault.Fault](cause)
	deadline := time.Now().Add(fenceTimeout)
	for index, rank := range n.Ranks {
		isDead := f != nil && f.Kind == fault.Died && f.Rank == rank
		for !isDead && n.flags[index].accessing.Load() != 0 {
			if time.Now().After(deadline) {
				return n.shared.dst.unshare(n.dst)
			}
			time.Sleep(fencePoll)
		}
	}
	return nil
}
