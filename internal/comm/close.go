package comm

import (
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/internal/fault"
)

// Close ends any call in progress, waits until all sent data has arrived, and frees the communicator. Closing the world closes the job.
func (c *Comm) Close() (err error) {
	if c.Size() == 0 {
		return nil
	}
	c.closeOnce.Do(func() {
		if c.path.IsWorld {
			err = c.closeWorld()
		} else {
			err = errors.Join(c.depart(), c.release())
			c.family.forget(c)
		}
	})
	return fault.InCall("Close", err)
}

func (c *Comm) closeWorld() error {
	children := c.family.close()
	all := append(slices.Clip(children), c)
	// A call on one communicator may be waiting inside a call on another, so wake every communicator before waiting for any.
	for _, each := range all {
		each.gate.closing.Store(true)
		each.Failures().Wake()
	}
	for _, each := range all {
		each.messages.stop()
	}
	// These two notices tell peers that this process did not crash. Send them first: a stopped peer's link may lack room for later notices.
	c.Failures().Depart(c.monitor.closure())
	c.path.Job.Plane.Depart()
	for _, each := range all { // stop all of them before any waits for its data to arrive
		each.stop()
	}
	var errs []error
	for _, child := range children {
		errs = append(errs, child.Close())
	}
	return errors.Join(append(errs, c.depart(), c.release(), c.path.Job.Close(c.path.Settings.Timeout))...)
}

// stop ends the calls and messages in progress, and tells the other ranks that this one closes the communicator.
func (c *Comm) stop() {
	c.stopOnce.Do(func() {
		c.messages.stop()
		c.gate.close(c.monitor.Wake)
		c.Failures().Depart(c.monitor.closure())
	})
}

// depart calls stop, and then waits until the other ranks have received all that this rank sent.
func (c *Comm) depart() error {
	if c.stop(); c.monitor.programKnows.Load() { // the program has seen a failure, so it does not rely on delivery
		return nil
	}
	return c.path.Group.AwaitDelivery(c.monitor.newFailure() == nil)
}

func (c *Comm) release() error {
	c.stop()
	defer c.messages.release()
	c.observer.phases.Close()
	return errors.Join(c.path.Close(), c.next.Release())
}
