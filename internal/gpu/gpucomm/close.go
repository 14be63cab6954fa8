package gpucomm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// closeTimeout is how long Close waits for the node's other ranks to close too.
const closeTimeout = 2 * time.Second

// ownedObjects are the driver's objects that a communicator has made for itself alone.
type ownedObjects struct {
	mu       sync.Mutex
	releases map[any]func() error
}

func (o *ownedObjects) add(object any, release func() error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.releases == nil {
		o.releases = map[any]func() error{}
	}
	o.releases[object] = release
}

func (o *ownedObjects) release(object any) error {
	o.mu.Lock()
	release := o.releases[object]
	delete(o.releases, object)
	o.mu.Unlock()
	return release()
}

func (c *Comm) newStream() (cuda.Stream, error) {
	s, err := c.driver.NewStream()
	if err == nil {
		c.owned.add(s, func() error { return c.driver.DestroyStream(s) })
	}
	return s, err
}

func (c *Comm) newEvent() (cuda.Event, error) {
	e, err := c.driver.NewEvent(false)
	if err == nil {
		c.owned.add(e, func() error { return c.driver.DestroyEvent(e) })
	}
	return e, err
}

// allocPrivate returns device memory that no other rank maps.
func (c *Comm) allocPrivate(bytes int) (cuda.Ptr, error) {
	p, err := c.driver.Alloc(bytes)
	if err == nil {
		c.owned.add(p, func() error { return c.driver.Free(p) })
	}
	return p, err
}

// Close waits for the work queued on the communicator's own streams, and releases all that it holds.
func (c *Comm) Close() error {
	if c.Size() == 0 {
		return nil
	}
	if alreadyClosed := c.closing.Swap(true); alreadyClosed {
		return nil
	}
	// A call in progress may be waiting in any sub-communicator, so all are closed to end it. With no
	// such call the world stays open a little longer, to report the failure of a rank that the GPU waits for.
	for !c.life.TryLock() {
		if c.inCall() {
			c.closeSubComms()
		}
		time.Sleep(time.Millisecond)
	}
	defer c.life.Unlock()

	var err error
	if c.device != nil {
		if err = c.within(c.drain); err != nil {
			c.failIfFaulted()
		}
	}
	c.closeSubComms()
	if err == nil && c.device != nil {
		err = c.release()
	} else if c.peers != nil {
		_ = c.peers.teardown.Close() // the first error says more
	}
	return callError("Close", err)
}

func (c *Comm) closeSubComms() {
	for _, sub := range []subComm{c.domain, c.lane, {Comm: c.world}} {
		_ = sub.Close() // it fails only if a segment cannot be unmapped
	}
}

// drain waits for the communicator's streams. If one is stuck nothing can be
// released, since the driver may wait for the whole GPU to free memory.
func (c *Comm) drain() error {
	var stopwatch wait.Stopwatch
	giveUp := func(time.Duration) error {
		waited, timeout := stopwatch.Elapsed(), c.world.Path().Settings.Timeout
		if f := c.blockingFault(); f != nil && waited > closeTimeout {
			return f
		}
		if timeout > 0 && waited > timeout || c.isBroken() && waited > closeTimeout {
			return fault.New(fault.Timeout, c.rank, "after %v, GPU %d still has work queued, so the communicator's memory stays allocated",
				waited.Round(time.Second), c.ordinal)
		}
		return nil
	}
	for object := range c.owned.releases {
		if stream, isStream := object.(cuda.Stream); isStream {
			if err := c.poll(stream, giveUp); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Comm) isBroken() bool {
	f := c.worldFault()
	return f != nil && !c.harmless(f)
}

// release frees in the background, since the driver may wait there for any stream of
// the GPU, and another communicator's may never finish.
func (c *Comm) release() error {
	freed := make(chan error, 1)
	go func() { freed <- c.within(c.freeAll) }()
	limited, cancel := wait.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	select {
	case err := <-freed:
		if !errors.Is(err, fault.ErrPeerFailed) && !errors.Is(err, fault.ErrClosed) {
			return err
		}
	case <-limited.Done():
	}
	c.world.Path().Log.Info("some rank of this node has not closed the communicator, or the GPU is busy, so GPU memory stays allocated")
	for _, r := range c.regions {
		if !r.fromAlloc && r.registration != staging {
			return fmt.Errorf("another rank may still map the registered memory at %#x, so it must not be freed: call Unregister before Close", r.Base)
		}
	}
	return nil
}

func (c *Comm) freeAll() (err error) {
	for _, object := range slices.Collect(maps.Keys(c.owned.releases)) {
		err = cmp.Or(err, c.owned.release(object))
	}
	if c.peers == nil {
		return cmp.Or(err, c.freeRegions())
	}
	return cmp.Or(err, c.peers.close(context.Background(), c.freeRegions))
}

func (c *Comm) freeRegions() (err error) {
	for _, r := range c.regions {
		if r.fromAlloc {
			err = cmp.Or(err, c.driver.Free(r.Base))
		}
	}
	return err
}
