package gpucall

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// closeTimeout is how long Close waits for the GPU to be idle, and for the node's other ranks to close too.
const closeTimeout = 2 * time.Second

// Close lets the calls that are queued finish, and releases the GPU's part and the communicator.
// It returns the failure of a call that was abandoned, unless another call has.
func (c *Comm) Close() error {
	if c.Core().Size() == 0 || c.closing.Swap(true) {
		return nil
	}
	var err error
	for !c.life.TryLock() {
		if c.meetings.Load() > 0 {
			c.finishQueued()
			err = cmp.Or(err, c.core.Close())
		}
		time.Sleep(time.Millisecond)
	}
	defer c.life.Unlock()
	c.finishQueued()
	if c.gpu == nil {
		return c.core.Close()
	}
	if !c.hasToldOfFailure.Load() && !c.core.Closing() {
		err = cmp.Or(err, c.Abandonment())
	}
	_, replayErr := briefly(c.replayer.Load().close)
	err = cmp.Or(err, replayErr, c.core.Close(), c.release())
	return fault.InCall("Close", err)
}

// finishQueued waits for the proxies of the calls that have returned, unless a collective is being made, which Close must end.
func (c *Comm) finishQueued() {
	if !c.calling.TryLock() {
		return
	}
	defer c.calling.Unlock()
	if c.lastProxy != nil {
		_ = c.awaitProxy(c.lastProxy, nil) // Close reports any failure
	}
	for since := time.Now(); c.pieces.Load() > 0; time.Sleep(time.Millisecond) {
		if time.Since(since) > faultPoll {
			c.failIfFaulted()
		}
	}
}

// briefly waits for body for closeTimeout, and then leaves it to the background. The driver may wait there for any stream of the GPU.
func briefly(body func() error) (hasEnded bool, err error) {
	ended := make(chan error, 1)
	go func() { ended <- body() }()
	limited, cancel := wait.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	select {
	case err := <-ended:
		return true, err
	case <-limited.Done():
		return false, nil
	}
}

func (c *Comm) release() error {
	exposed := c.gpu.Exposed()
	if hasEnded, err := briefly(func() error {
		return c.gpu.Within(func() error {
			isDone := c.gpu.Backlog()
			if err := wait.ForDevice(func(time.Duration) (bool, error) { return isDone() }); err != nil {
				return err
			}
			return c.gpu.Free()
		})
	}); hasEnded {
		return err
	}
	c.core.Path().Log.Info("some rank of this node has not closed the communicator, or the GPU is busy, so GPU memory stays allocated until then")
	if exposed != 0 {
		return fmt.Errorf("another rank may still map the registered memory at %#x, so it must not be freed: call Unregister before Close", exposed)
	}
	return nil
}
