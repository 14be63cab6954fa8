// Package gpucall has the calls that programs make on GPU memory, for every front. They are calls of an ordinary
// communicator, which keeps them in order, plans them, compares them among the ranks and spreads their failures.
// This package checks the buffers, and then has the communicator run the host's half while package gpu queues the other.
package gpucall

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
)

// A Comm is a communicator with a GPU. Like comm.Comm, it must have no exported or embedded field.
type Comm struct {
	core *comm.Comm
	gpu  *gpu.Node

	// calling is held while a collective is being made. It guards the next three.
	calling     sync.Mutex
	isConnected bool
	direct      []*inter.Lane
	lastProxy   *comm.Request

	replayer atomic.Pointer[replayer] // nil until a call is captured
	// lastMet and lastQueued number collectives: see queued.
	lastMet, lastQueued atomic.Int64
	lastStep            atomic.Int64
	pieces              atomic.Int32 // of messages, that are still on their way

	life     sync.RWMutex // calls hold it shared, and Close alone
	meetings atomic.Int32 // calls in progress that wait for other ranks
	closing  atomic.Bool

	hasToldOfFailure atomic.Bool
}

// New returns a communicator of parent's ranks and settings, in which this rank uses the GPU of an ordinal.
func New(ctx context.Context, parent *comm.Comm, ordinal int) (*Comm, error) {
	core, err := parent.Dup(ctx, &config.Options{OnGPU: true})
	if err != nil {
		return nil, fault.InCall(call.New, err)
	}
	c, err := Attach(ctx, core, ordinal)
	if err == nil {
		err = c.connect(ctx, call.Signature{Kind: call.New})
	}
	if err != nil {
		_ = c.Close() // the first error says more
		return nil, fault.InCall(call.New, err)
	}
	return c, nil
}

// Attach gives a communicator this rank's GPU, and involves no other rank. The first collective connects the
// ranks' GPUs, and until then messages pass through the host. Even with an error the result must be closed, which closes core.
func Attach(ctx context.Context, core *comm.Comm, ordinal int) (c *Comm, err error) {
	path := core.Path()
	c = &Comm{core: core}
	if c.gpu, err = gpu.Open(ordinal, path.Rank, plan.GPURoom(path.Layout, &path.Settings.Values)); err == nil {
		err = c.gpu.Within(func() error {
			why, err := c.gpu.TryGates(c.awaitUnder(ctx))
			if why != nil {
				path.Log.Warn("calls on GPU memory hold the host until their stream has done its part, because streams cannot wait for a value: " + why.Error())
			}
			// Ranks of one process share hardware queues, and perhaps a stream. One that is held would hold up those that it waits for.
			c.gpu.HostWaits = c.gpu.HostWaits || path.Waiter.Goroutines
			return err
		})
	}
	return c, c.fail(err)
}

// Core is the communicator under c, or nil.
func (c *Comm) Core() *comm.Comm {
	if c == nil {
		return nil
	}
	return c.core
}

// GPU is for a caller that needs the driver itself.
func (c *Comm) GPU() *gpu.Node { return c.gpu }

// Abort fails the communicator on every rank.
func (c *Comm) Abort(cause error) { c.Core().Abort(cause) }

// enter runs body as a call that Close waits for.
func (c *Comm) enter(name any, body func() error) error {
	if c.Core().Size() == 0 {
		return fault.InCall(name, fault.New(fault.Invalid, fault.NoRank, "the communicator is nil: get one from New"))
	}
	if !c.life.TryRLock() { // only Close holds it
		return fault.InCall(name, fault.ErrClosed)
	}
	defer c.life.RUnlock()
	if c.closing.Load() {
		return fault.InCall(name, fault.ErrClosed)
	}
	err := body()
	if err != nil && c.core.Failures().Revoked() {
		c.hasToldOfFailure.Store(true)
	}
	return err
}

// meet is enter for a call that waits for other ranks.
func (c *Comm) meet(kind call.Kind, body func() error) error {
	return c.enter(kind, func() error {
		c.meetings.Add(1)
		defer c.meetings.Add(-1)
		return body()
	})
}

// collective is meet for a call that has its place in the ranks' one order.
func (c *Comm) collective(kind call.Kind, body func() error) error {
	return c.meet(kind, func() error {
		if !c.calling.TryLock() {
			return c.core.RefuseSecondCaller(kind)
		}
		defer c.calling.Unlock()
		return body()
	})
}

// local runs body as a call that concerns no other rank.
func (c *Comm) local(name string, body func() error) error {
	return c.enter(name, func() error {
		err := c.gpu.Within(body)
		if err != nil {
			c.failIfFaulted()
		}
		return fault.InCall(name, err)
	})
}

// failIfFaulted breaks the communicator if a kernel of this process has faulted. No work runs after that, and a proxy cannot find out.
func (c *Comm) failIfFaulted() {
	_ = c.fail(c.gpu.Within(func() error { // the caller has its own error
		_, err := c.gpu.Backlog()()
		return err
	}))
}

// fail breaks the communicator outside a call of its own, and returns the first cause. Nil stays nil.
func (c *Comm) fail(err error) error {
	if err == nil || fault.IsClosed(err) {
		return err
	}
	return c.core.Failures().Fail(fault.From(err, c.core.Rank()))
}

// PickDevice spreads each node's ranks over its GPUs, and returns this rank's ordinal.
func PickDevice(ctx context.Context, parent *comm.Comm) (int, error) {
	// A rank with no GPU breaks this communicator, and not the caller's.
	c, err := parent.Dup(ctx, &config.Options{})
	if err != nil {
		return 0, fault.InCall(call.PickDevice, err)
	}
	defer c.Close()
	var all, local [][]gpu.Candidate
	if err := c.Do(ctx, call.PickDevice, func() error {
		own, err := gpu.Candidates()
		if err == nil {
			all, err = step.AllgatherJSON(c.Steps(), own)
		}
		return err
	}); err != nil {
		return 0, err
	}
	for _, rank := range c.Path().NodeRanks {
		local = append(local, all[rank])
	}
	return gpu.Assign(local)[c.Path().LocalRank], nil
}
