package gpuipc

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

const (
	nilContext = "the context is nil: pass context.Background() if there is no other"
	// noticeGrace is how long a failure may take to show by all of its routes.
	noticeGrace = 500 * time.Millisecond
)

// local runs body as a call that concerns no other rank.
func (c *Comm) local(name string, body func() error) error {
	return c.enter(name, func() error {
		err := c.within(body)
		if err != nil {
			c.failIfFaulted(name)
		}
		return callError(name, err)
	})
}

// failIfFaulted breaks the communicator if a kernel of this process has faulted.
// No work runs after that, so the other ranks' streams would wait for ever.
func (c *Comm) failIfFaulted(name string) {
	err := c.within(func() error {
		_, err := c.driver.Done(c.main)
		return err
	})
	if err != nil {
		_ = c.fail(name, err) // the caller has its own error
	}
}

// collective runs body as a call that every rank makes. Its failure breaks the communicator.
func (c *Comm) collective(ctx context.Context, name string, body func() error) error {
	return c.enter(name, func() error {
		if !c.calling.CompareAndSwap(false, true) {
			return c.fail(name, c.invalid("two goroutines called the communicator at once; give each its own, from New"))
		}
		defer c.calling.Store(false)
		if failure := c.failure.Load(); failure != nil {
			return *failure
		}
		if ctx == nil {
			return c.fail(name, c.invalid(nilContext))
		}
		if err := c.within(body); err != nil {
			return c.fail(name, err)
		}
		return nil
	})
}

func (c *Comm) enter(name string, body func() error) error {
	if c.Size() == 0 {
		return callError(name, fault.New(fault.Invalid, fault.NoRank, "the communicator is nil: get one from New"))
	}
	if !c.life.TryRLock() { // only Close holds it
		return callError(name, hier.ErrClosed)
	}
	defer c.life.RUnlock()
	if c.closing.Load() {
		return callError(name, hier.ErrClosed)
	}
	return body()
}

// invalid is the fault of this rank's bad argument.
func (c *Comm) invalid(format string, args ...any) error {
	return fault.New(fault.Invalid, c.rank, format, args...)
}

// callError is the error that a call returns.
func callError(name string, err error) error {
	f, isFault := errors.AsType[*fault.Fault](err)
	switch {
	case err == nil:
		return nil
	case isFault && f.Rank != fault.NoRank:
		err = &hier.RankError{Rank: f.Rank, Err: f}
	case isFault:
		err = f
	case errors.Is(err, hier.ErrClosed):
		err = fmt.Errorf("%w; call Close only after its last use, and note that closing the world closes all", hier.ErrClosed)
	}
	return fmt.Errorf("gpuipc: %s: %w", name, err)
}

// fail breaks the communicator, and returns the first error that did. The other
// ranks may be waiting in any team: the world carries the cause, and the others are aborted.
func (c *Comm) fail(name string, err error) error {
	if !errors.Is(err, hier.ErrClosed) {
		f := c.firstCause(fault.From(err, c.rank))
		c.inside.Fail(f)
		c.abortSubComms(f)
		err = f
	}
	err = callError(name, err)
	c.failure.CompareAndSwap(nil, &err)
	return *c.failure.Load()
}

func (c *Comm) abortSubComms(cause error) {
	c.domain.Abort(cause)
	c.lane.Abort(cause)
}

// firstCause finds the fault for which a team was aborted.
func (c *Comm) firstCause(f *fault.Fault) *fault.Fault {
	for began := time.Now(); f.Kind == fault.Aborted && time.Since(began) < noticeGrace; time.Sleep(time.Millisecond) {
		if known := c.inside.Fault(); known != nil && known.Kind != fault.Left {
			return known
		}
	}
	return f
}

// Abort fails the communicator on every rank, as [hier.Comm.Abort] does.
func (c *Comm) Abort(cause error) {
	if c.Size() > 0 {
		c.world.Abort(cause)
		c.abortSubComms(cause)
	}
}

// An opening is what all ranks of a call must agree on.
type opening struct {
	call.Signature
	chore chore
}

// A chore is a collective call that has no signature in hier.
type chore int64

const (
	freeing chore = iota + 1
	registering
	unregistering
)

func (o opening) String() string {
	if o.chore == 0 {
		return o.Signature.String()
	}
	return [...]string{freeing: "Free", registering: "Register", unregistering: "Unregister"}[o.chore]
}

// open returns once all ranks are known to make the same call.
func (c *Comm) open(ctx context.Context, o opening) error {
	// The ranks agree if the maximum of each word, and of its complement, is their own.
	words := raw.As[int64](raw.Bytes([]opening{o}))
	for _, word := range words {
		words = append(words, ^word)
	}
	maxima := make([]int64, len(words))
	if err := hier.Allreduce(ctx, c.world.Comm, maxima, words, hier.Max); err != nil {
		return inTermsOf(o, call.Signature{Kind: call.Allreduce, Type: kernel.Int64, Op: kernel.Max, Count: int64(len(words))}, err)
	}
	if slices.Equal(maxima, words) {
		return nil
	}
	all, err := gatherFixed(ctx, c.world.Comm, o)
	if err != nil {
		return err
	}
	other := slices.IndexFunc(all, func(theirs opening) bool { return theirs != all[0] })
	return fault.New(fault.Mismatch, other, "rank 0 called %v, but rank %d called %v; "+
		"all ranks must make the same calls in the same order", all[0], other, all[other])
}

// inTermsOf makes a timeout name the program's call, and not the one that carried it.
func inTermsOf(o opening, carrier call.Signature, err error) error {
	if f, isFault := errors.AsType[*fault.Fault](err); isFault && f.Kind == fault.Timeout {
		f = f.At(f.Round)
		f.Text = strings.Replace(f.Text, carrier.String(), o.String(), 1)
		return f
	}
	return err
}
