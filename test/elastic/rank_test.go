package elastic

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"

	"go.uber.org/goleak"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

const mostElements = 1 << 17

// summingRank checks sums until it gets SIGUSR1, shrinks after every failure, and takes in new ranks. SIGUSR2 makes it abort its first world.
// Its argument, if any, is the timeout from after start-up: the machine may be slow.
var summingRank = testkit.Register("summing", func(ctx context.Context, args []string) error {
	told := testkit.Notify(syscall.SIGUSR1)
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	fmt.Println("id:", c.IDs()[c.Rank()])
	aborts := testkit.Notify(syscall.SIGUSR2)
	go func(first *hier.Comm) {
		if <-aborts != nil {
			first.Abort(errors.New("it was told to"))
		}
	}(c)
	if len(args) > 0 && os.Getenv("HIER_RANK") != "new" {
		c, err = c.Shrink(ctx, hier.WithSetting("HIER_TIMEOUT", args[0]))
	}
	s := summer{told: told, buffers: [2][]int64{make([]int64, mostElements), make([]int64, mostElements)}}
	for next := c; err == nil && next != nil; {
		c = next
		if next, err = s.sumOn(ctx, c); err != nil && !errors.Is(err, errWrong) {
			fmt.Println("failed:", err)
			next, err = c.Shrink(ctx)
		}
	}
	for name, kind := range map[string]error{"peer": hier.ErrPeerFailed, "timeout": hier.ErrTimeout} {
		if errors.Is(err, kind) {
			fmt.Println("kind:", name)
		}
	}
	signal.Stop(aborts)
	close(aborts)
	return errors.Join(err, c.Close(), s.free(), testkit.Leftovers(), goleak.Find())
})

var errWrong = errors.New("WRONG")

type summer struct {
	told    chan os.Signal
	buffers [2][]int64
	isAlloc bool // the second buffer is from Alloc, on this communicator or an earlier one
}

func (s *summer) free() error {
	if !s.isAlloc {
		return nil
	}
	return hier.Free(s.buffers[1])
}

// sumOn returns the communicator that Grow has put in c's place, or nil once it is told to stop.
func (s *summer) sumOn(ctx context.Context, c *hier.Comm) (*hier.Comm, error) {
	ids, total := c.IDs(), int64(0)
	for _, id := range ids {
		total += int64(id+1) * int64(id+1)
	}
	own, random := int64(ids[c.Rank()]+1), rand.New(rand.NewPCG(uint64(total), 0))
	for round := 0; ; round++ {
		data := s.buffers[random.IntN(2)][:1+random.IntN(mostElements>>(4*random.IntN(5)))]
		for i := range data {
			data[i] = own * own * int64(round+i+1)
		}
		if err := hier.Allreduce(ctx, c, data, data, hier.Sum); err != nil {
			return nil, err
		}
		for i, sum := range data {
			if sum != total*int64(round+i+1) {
				return nil, fmt.Errorf("%w sum in %v", errWrong, ids)
			}
		}
		if round == 0 {
			fmt.Println("summed at:", time.Now().UnixMicro())
		}
		if err := s.doSomethingElse(ctx, c, round); err != nil {
			return nil, err
		}
		if stops, err := hier.AllreduceValue(ctx, c, len(s.told), hier.Max); err != nil || stops > 0 {
			return nil, err
		}
		if grown, err := c.Grow(ctx); grown != c {
			return grown, err
		}
	}
}

func (s *summer) doSomethingElse(ctx context.Context, c *hier.Comm, round int) error {
	switch round % 8 {
	case 1:
		peers := []int{(c.Rank() + 1) % c.Size(), (c.Rank() + c.Size() - 1) % c.Size()}
		got := []int{0}
		err := hier.SendRecv(ctx, c, got, peers[1], c.IDs()[c.Rank():][:1], peers[0], 0)
		if err == nil && got[0] != c.IDs()[peers[1]] {
			return fmt.Errorf("%w message", errWrong)
		}
		return err
	case 2:
		data := slices.Repeat(c.IDs()[c.Rank():][:1], 1000)
		err := hier.Bcast(ctx, c, data, 0)
		if err == nil && data[999] != c.IDs()[0] {
			return fmt.Errorf("%w Bcast", errWrong)
		}
		return err
	case 3:
		dup, err := c.Dup(ctx)
		if err == nil && !slices.Equal(dup.IDs(), c.IDs()) {
			return fmt.Errorf("%w IDs", errWrong)
		}
		return errors.Join(err, dup.Close())
	case 5:
		fresh, err := hier.Alloc[int64](ctx, c, mostElements)
		if err == nil {
			err = s.free()
			s.buffers[1], s.isAlloc = fresh, true
		}
		if round == 5 && err == nil {
			fmt.Println("holds:", len(testkit.Resources()), runtime.NumGoroutine())
			fmt.Println("group:", c.IDs())
		}
		return err
	}
	return nil
}
