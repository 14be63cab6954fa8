package hier_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

var (
	programCount = flag.Int("programs", 4, "how many random programs to run")
	multicasts   = flag.Bool("multicast", true, "whether random worlds may use IP multicast, which qemu-user lacks")
	programSeed  = flag.Uint64("program.seed", 0, "run only the random program with this seed")
)

// A program is one rank's part of a long random sequence of calls on one communicator.
// All its ranks draw the same numbers from shared, and each its own from private.
type program struct {
	comm            *hier.Comm
	shared, private *rand.Rand

	arena   []int64        // what is left of memory from Alloc
	pending []func() error // each waits for a request, and checks its result
}

func TestRandomPrograms(t *testing.T) {
	for range *programCount {
		seed := *programSeed
		if seed == 0 {
			seed = rand.Uint64()
		}
		random := rand.New(rand.NewPCG(seed, 0))
		layout := pick(random, "2", "3", "5", "2x2", "3x1", "3,1,2:cyclic", "1,4")
		setting := pick(random, [2]string{"HIER_SHM", "on"}, [2]string{"HIER_SHM", "off"}, [2]string{"HIER_CHUNK", "4k"},
			[2]string{"HIER_SMALL", "0"}, [2]string{"HIER_REPRODUCIBLE", "on"}, [2]string{"HIER_LEADERS", "2"}, [2]string{"HIER_BCAST", "multicast"})
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			if err := runProgram(ctx, c, seed, 0, 150); err != nil {
				return fmt.Errorf("-program.seed %d: %w", seed, err)
			}
			return nil
		}, hier.WithSetting(setting[0], setting[1]), hier.WithSetting("HIER_TIMEOUT", "60s"))
	}
}

func pick[T any](random *rand.Rand, among ...T) T { return among[random.IntN(len(among))] }

// runProgram makes so many calls. Each communicator that it makes runs a program of its own meanwhile.
func runProgram(ctx context.Context, c *hier.Comm, seed uint64, depth, calls int) error {
	p := &program{comm: c, shared: rand.New(rand.NewPCG(seed, 1)), private: rand.New(rand.NewPCG(seed, uint64(2+c.Rank())))}
	arena, err := hier.Alloc[int64](ctx, c, 1<<17)
	defer hier.Free(arena) //nolint:errcheck // TestAllocAndFree checks it
	var children sync.WaitGroup
	childErrs := make([]error, calls)
	for i := 0; i < calls && err == nil; i++ {
		if len(p.pending) == 0 {
			p.arena = arena
		}
		switch choice := p.shared.IntN(100); {
		case choice < 3 && depth < 2:
			var child *hier.Comm
			childSeed := p.shared.Uint64()
			if child, err = p.derive(ctx); child != nil {
				children.Go(func() { childErrs[i] = errors.Join(runProgram(ctx, child, childSeed, depth+1, calls/3), child.Close()) })
			}
		case choice < 5:
			err = p.share(ctx)
		case choice < 30:
			err = p.message(ctx)
		default:
			k := drawCollective(c, p.shared.IntN(len(collectives)), p.shared, p.buffer)
			err = p.issue(func() error { return k.run(ctx) }, func() *hier.Request { return k.start(ctx) }, k.check)
		}
		if err == nil && p.shared.IntN(8) == 0 {
			err = p.drain()
		}
	}
	if err != nil {
		c.Abort(err)
	}
	err = errors.Join(err, p.drain())
	children.Wait()
	return errors.Join(append(childErrs, err)...)
}

// buffer is from Alloc or not, as this rank likes.
func (p *program) buffer(length int) (buffer []int64) {
	if length > len(p.arena) || p.private.IntN(4) == 0 {
		return make([]int64, length)
	}
	buffer, p.arena = p.arena[:length], p.arena[length:]
	return buffer
}

// issue makes a call in one of its two forms, as this rank likes.
func (p *program) issue(run func() error, start func() *hier.Request, check func() error) error {
	if p.private.IntN(2) == 0 {
		return errors.Join(run(), check())
	}
	p.expect(start(), check)
	return nil
}

func (p *program) expect(request *hier.Request, check func() error) {
	p.pending = append(p.pending, func() error { return errors.Join(request.Wait(), check()) })
}

func (p *program) drain() (err error) {
	p.private.Shuffle(len(p.pending), func(i, j int) { p.pending[i], p.pending[j] = p.pending[j], p.pending[i] })
	for _, finish := range p.pending {
		err = errors.Join(err, finish())
	}
	p.pending = nil
	return err
}

func (p *program) derive(ctx context.Context) (*hier.Comm, error) {
	switch p.shared.IntN(3) {
	case 0:
		return p.comm.Dup(ctx)
	case 1:
		return p.comm.SplitType(ctx, pick(p.shared, hier.Node, hier.Leaders))
	}
	return p.comm.Split(ctx, p.private.IntN(5)/2-p.private.IntN(5)/4, p.private.IntN(10))
}

func (p *program) share(ctx context.Context) error {
	root, want := p.shared.IntN(p.comm.Size()), ranks.Numbers(p.shared.Int64(), 0, anyBytes(p.shared)/8)
	got, err := hier.ShareFrom(ctx, p.comm, want, root)
	return errors.Join(err, ranks.Same("ShareFrom", got, want), hier.Free(got))
}

// message has one rank send to some others, or all send round a ring.
func (p *program) message(ctx context.Context) error {
	c, tag, seed, length := p.comm, p.shared.IntN(3), p.shared.Int64(), anyBytes(p.shared)/8
	me, size, got := c.Rank(), c.Size(), p.buffer(length)
	came := func(from int) func() error {
		return func() error {
			return ranks.Same(fmt.Sprint("message from ", from), got, ranks.Numbers(seed, from, length))
		}
	}
	own := ranks.Numbers(seed, me, length)
	if distance := p.shared.IntN(2 * size); distance < size {
		from, to := (me+size-distance)%size, (me+distance)%size
		return p.issue(func() error { return hier.SendRecv(ctx, c, got, from, own, to, tag) },
			func() *hier.Request { return hier.StartSendRecv(ctx, c, got, from, own, to, tag) }, came(from))
	}
	ranks := p.shared.Perm(size)[:1+p.shared.IntN(size)]
	sender, targets, nothing := ranks[0], ranks[1:], func() error { return nil }
	switch {
	case me == sender && len(targets) == 1:
		return p.issue(func() error { return hier.Send(ctx, c, own, targets[0], tag) },
			func() *hier.Request { return hier.StartSend(ctx, c, own, targets[0], tag) }, nothing)
	case me == sender:
		return p.issue(func() error { return hier.Multicast(ctx, c, own, targets, tag) },
			func() *hier.Request { return hier.StartMulticast(ctx, c, own, targets, tag) }, nothing)
	case slices.Contains(targets, me):
		return p.issue(func() error { return hier.Recv(ctx, c, got, sender, tag) },
			func() *hier.Request { return hier.StartRecv(ctx, c, got, sender, tag) }, came(sender))
	}
	return nil
}
