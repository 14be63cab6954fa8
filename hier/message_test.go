package hier_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

// bothWays has a layout for rings, and one for the network.
var bothWays = []string{"2", "2x1"}

// letter returns bytes that no other seed gives.
func letter(seed, length int) []byte {
	b := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

func receiveLetter(ctx context.Context, c *hier.Comm, seed, length, from, tag int) error {
	got := make([]byte, length)
	if err := hier.Recv(ctx, c, got, from, tag); err != nil {
		return err
	}
	return ranks.Same(fmt.Sprint("letter ", seed), got, letter(seed, length))
}

func waitAll(requests []*hier.Request) (err error) {
	for _, r := range requests {
		err = errors.Join(err, r.Wait())
	}
	return err
}

// Any messages arrive, in order within a tag, however the receives are ordered across tags.
func TestMessagesMatchTheirReceives(t *testing.T) {
	for _, layout := range []string{"1", "3", "2x1", "2x2", "1,3", "2x3:cyclic", "2,1"} {
		seed, shm := rand.Uint64(), layout != "2,1"
		errs, _ := hiertest.Errors(t.Context(), layout, func(ctx context.Context, c *hier.Comm) error {
			random := rand.New(rand.NewPCG(seed, 0))
			var requests []*hier.Request
			var wanted [3][][3]int // by tag: seed, length, sender
			for i := range 60 {
				from, tag, to := random.IntN(c.Size()), random.IntN(3), random.Perm(c.Size())[:1+random.IntN(c.Size())]
				length := []int{0, 1, 72, 73, 5000, 64 << 10, 64<<10 + 1, random.IntN(300_000)}[random.IntN(8)]
				if from == c.Rank() {
					requests = append(requests, hier.StartMulticast(ctx, c, letter(i, length), to, tag))
				}
				if slices.Contains(to, c.Rank()) {
					wanted[tag] = append(wanted[tag], [3]int{i, length, from})
				}
			}
			var checks []func() error
			for _, tag := range rand.Perm(3) {
				for _, w := range wanted[tag] {
					got := make([]byte, w[1])
					requests = append(requests, hier.StartRecv(ctx, c, got, w[2], tag))
					checks = append(checks, func() error { return ranks.Same(fmt.Sprint(w), got, letter(w[0], w[1])) })
				}
			}
			err := waitAll(requests)
			for _, check := range checks {
				err = errors.Join(err, check())
			}
			return err
		}, hier.WithSharedMemory(shm), hier.WithTimeout(20*time.Second))
		if err := errors.Join(errs...); err != nil {
			t.Errorf("%s, seed %d: %v", layout, seed, err)
		}
	}
}

func TestShortSendsDoNotWaitAndLongOnesAreNotHeld(t *testing.T) {
	for _, layout := range bothWays {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) (err error) {
			const fit, bytes = 16, 64 << 10
			other := 1 - c.Rank()
			for lap := 0; lap < 3 && err == nil; lap++ { // credit must come back
				for i := range fit {
					err = errors.Join(err, hier.Send(ctx, c, letter(i, bytes), other, i))
				}
				extra := hier.StartSend(ctx, c, letter(fit, bytes), other, fit)
				err = errors.Join(err, hier.Barrier(ctx, c))
				time.Sleep(20 * time.Millisecond)
				if done, _ := extra.Test(); done {
					return errors.New("a message beyond the window went before its receive")
				}
				err = errors.Join(err, hier.Barrier(ctx, c))
				for i := fit; i >= 0; i-- {
					err = errors.Join(err, receiveLetter(ctx, c, i, bytes, other, i))
				}
				err = errors.Join(err, extra.Wait(), hier.Barrier(ctx, c))
			}
			return err
		})
	}
}

func TestMessagesMoveWhileTheRankIsElsewhere(t *testing.T) {
	for _, layout := range bothWays {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			const bytes = 3 << 20
			if c.Rank() == 0 {
				return errors.Join(hier.Send(ctx, c, letter(1, bytes), 1, 0), ranks.Sum(ctx, c, 5), hier.Send(ctx, c, []byte{7}, 1, 0))
			}
			long, short := make([]byte, bytes), make([]byte, 1)
			first, second := hier.StartRecv(ctx, c, long, 0, 0), hier.StartRecv(ctx, c, short, 0, 0)
			err := ranks.Sum(ctx, c, 5)
			<-second.Done()
			return errors.Join(err, first.Wait(), second.Wait(), ranks.Same("long", long, letter(1, bytes)), ranks.Same("short", short, []byte{7}))
		})
	}
}

func TestGoroutinesShareACommunicatorsMessages(t *testing.T) {
	hiertest.Run(t, "2,1", func(ctx context.Context, c *hier.Comm) error {
		errs := make([]error, 5)
		var talkers sync.WaitGroup
		for tag := range 4 {
			talkers.Go(func() {
				from, to := (c.Rank()+2)%3, (c.Rank()+1)%3
				for i := 0; i < 100 && errs[tag] == nil; i++ {
					got := make([]byte, i*i*tag*4)
					errs[tag] = errors.Join(hier.SendRecv(ctx, c, got, from, letter(i+c.Rank(), len(got)), to, tag), ranks.Same("ring", got, letter(i+from, len(got))))
				}
			})
		}
		for range 50 {
			errs[4] = errors.Join(errs[4], ranks.Sum(ctx, c, 100))
		}
		talkers.Wait()
		return errors.Join(errs...)
	})
}

func TestMessagesOutliveTheirSender(t *testing.T) {
	for _, layout := range []string{"3", "1,2"} {
		left := make(chan struct{})
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) (err error) {
			if c.Rank() == 0 {
				defer close(left)
				for i := range 10 {
					err = errors.Join(err, hier.Multicast(ctx, c, letter(i, 60_000), []int{1, 2}, 0))
				}
				return errors.Join(err, c.Close())
			}
			<-left
			for i := range 10 {
				err = errors.Join(err, receiveLetter(ctx, c, i, 60_000, 0, 0))
			}
			return errors.Join(err, hier.SendRecv(ctx, c, []int{0}, 3-c.Rank(), []int{0}, 3-c.Rank(), 0))
		})
	}
}

func TestMulticastLeavesTheNodeOnceForEachOther(t *testing.T) {
	for _, bytes := range []int{1000, 1 << 20} {
		hiertest.Run(t, "2,4,3", func(ctx context.Context, c *hier.Comm) (err error) {
			targets, before, want := []int{1, 2, 3, 5, 6, 7, 8}, c.Stats().Cost, hier.Cost{}
			if c.Rank() == 0 {
				err, want = hier.Multicast(ctx, c, letter(1, bytes), targets, 0), hier.Cost{BytesSent: 2 * int64(bytes), Messages: 2}
			} else if slices.Contains(targets, c.Rank()) {
				err = receiveLetter(ctx, c, 1, bytes, 0, 0)
			}
			after := c.Stats()
			return errors.Join(err, ranks.Same("bytes and messages", []int64{after.BytesSent - before.BytesSent, after.Messages - before.Messages},
				[]int64{want.BytesSent, want.Messages}))
		})
	}
}

func TestAMessageOfAnotherLengthOrTypeIsAnError(t *testing.T) {
	for _, layout := range bothWays {
		for _, count := range []int{4, 100_000} {
			for sent, send := range map[string]ranks.Body{
				fmt.Sprint(count+1, " int32"): func(ctx context.Context, c *hier.Comm) error { return hier.Send(ctx, c, make([]int32, count+1), 1, 3) },
				fmt.Sprint(count, " float32"): func(ctx context.Context, c *hier.Comm) error { return hier.Send(ctx, c, make([]float32, count), 1, 3) },
			} {
				got := slices.Repeat([]int32{9}, count)
				errs := ranks.Failures(t, layout, ranks.ExceptOn(1,
					func(ctx context.Context, c *hier.Comm) error { return hier.Recv(ctx, c, got, 0, 3) },
					func(ctx context.Context, c *hier.Comm) error { return errors.Join(send(ctx, c), hier.Barrier(ctx, c)) }))
				ranks.Expect(t, errs, hier.ErrMismatch, 0, "sent "+sent, fmt.Sprint(count, " int32 with tag 3"))
				if slices.Contains(got, 0) {
					t.Error("the buffer was changed")
				}
			}
		}
	}
}

// A short blocking call may skip the queues of its link, but not what waits in them.
func TestShortBlockingCallsKeepTheOrderOfStartedOnes(t *testing.T) {
	seed := rand.Uint64()
	t.Log("seed", seed)
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) (err error) {
		both, own := rand.New(rand.NewPCG(seed, 2)), rand.New(rand.NewPCG(seed, uint64(c.Rank())))
		for burst := 0; burst < 400 && err == nil; burst++ { // several times the ring, and the credit
			from := both.IntN(2)
			var started []func() error
			for i := range 1 + both.IntN(20) {
				length, tag := []int{0, 72, 73, 4096, 4097, both.IntN(4096)}[both.IntN(6)], both.IntN(2)
				want, got := letter(20*burst+i, length), make([]byte, length)
				switch blocks := own.IntN(8) > 0; {
				case from == c.Rank() && blocks:
					err = errors.Join(err, hier.Send(ctx, c, want, 1-from, tag))
				case from == c.Rank():
					started = append(started, hier.StartSend(ctx, c, want, 1-from, tag).Wait)
				case blocks:
					err = errors.Join(err, hier.Recv(ctx, c, got, from, tag), ranks.Same("blocking", got, want))
				default:
					r := hier.StartRecv(ctx, c, got, from, tag)
					started = append(started, func() error { return errors.Join(r.Wait(), ranks.Same("started", got, want)) })
				}
			}
			for _, wait := range started {
				err = errors.Join(err, wait())
			}
		}
		return err
	})
}

// A rank's own message is in its ring, unread, when the receive begins.
func TestAShortReceiveChecksTheMessageThatIsReady(t *testing.T) {
	var got []int32
	receive := func(ctx context.Context, c *hier.Comm) error { return hier.Recv(ctx, c, got, 0, 0) }
	for name, test := range map[string]struct {
		receive ranks.Body
		want    error
	}{
		"length": {func(ctx context.Context, c *hier.Comm) error { return hier.Recv(ctx, c, got[1:], 0, 0) }, hier.ErrMismatch},
		"type":   {func(ctx context.Context, c *hier.Comm) error { return hier.Recv(ctx, c, make([]float32, 4), 0, 0) }, hier.ErrMismatch},
		"abort":  {func(ctx context.Context, c *hier.Comm) error { c.Abort(errors.New("why")); return receive(ctx, c) }, hier.ErrPeerFailed},
		"close":  {func(ctx context.Context, c *hier.Comm) error { return errors.Join(c.Close(), receive(ctx, c)) }, hier.ErrClosed},
		"context": {func(ctx context.Context, c *hier.Comm) error {
			ctx, cancel := context.WithCancel(ctx)
			cancel()
			return receive(ctx, c)
		}, context.Canceled},
	} {
		got = []int32{9, 9, 9, 9}
		errs := ranks.Failures(t, "1", func(ctx context.Context, c *hier.Comm) error {
			if err := errors.Join(hier.SendRecv(ctx, c, []int{0}, 0, []int{0}, 0, 0), hier.Send(ctx, c, make([]int32, 4), 0, 0)); err != nil {
				return fmt.Errorf("too soon: %s", err.Error())
			}
			return test.receive(ctx, c)
		})
		if !errors.Is(errs[0], test.want) || slices.Contains(got, 0) {
			t.Errorf("%s: got %v and %v, want %v and an unchanged buffer", name, errs[0], got, test.want)
		}
	}
}

func receiveFrom(rank int) ranks.Body {
	return func(ctx context.Context, c *hier.Comm) error { return hier.Recv(ctx, c, []int{0}, rank, 0) }
}

func TestBadMessagesFailThePeerToo(t *testing.T) {
	x := make([]int, 4)
	for text, bad := range map[string]ranks.Body{
		"2 is not a rank":  func(ctx context.Context, c *hier.Comm) error { return hier.Send(ctx, c, x, 2, 0) },
		"-1 is not a rank": func(ctx context.Context, c *hier.Comm) error { return hier.Multicast(ctx, c, x, []int{1, -1}, 0) },
		"-1 is not a tag":  func(ctx context.Context, c *hier.Comm) error { return hier.StartRecv(ctx, c, x, 1, -1).Wait() },
		"overlap":          func(ctx context.Context, c *hier.Comm) error { return hier.SendRecv(ctx, c, x[:2], 1, x[1:], 1, 0) },
		"twice":            func(ctx context.Context, c *hier.Comm) error { return hier.Multicast(ctx, c, x, []int{1, 1}, 0) },
		"limit of 1024":    func(ctx context.Context, c *hier.Comm) error { return hier.Multicast(ctx, c, x, make([]int, 1025), 0) },
	} {
		ranks.Expect(t, ranks.Failures(t, "2", ranks.ExceptOn(0, bad, receiveFrom(0))), hier.ErrInvalid, 0, text)
	}
}

func TestEveryWaitForAMessageEnds(t *testing.T) {
	// Each rank waits for the one before, so only rank 1 sees rank 0 itself.
	chain := func(ctx context.Context, c *hier.Comm) error { return receiveFrom(c.Rank()-1)(ctx, c) }
	later := func(act func(*hier.Comm)) ranks.Body {
		return func(_ context.Context, c *hier.Comm) error {
			time.Sleep(30 * time.Millisecond)
			act(c)
			return nil
		}
	}
	for _, layout := range []string{"3", "3x1"} {
		t.Run(layout, func(t *testing.T) {
			t.Parallel()
			ranks.Expect(t, ranks.Failures(t, layout, ranks.ExceptOn(0, later(func(c *hier.Comm) { c.Close() }), chain))[1:], hier.ErrPeerFailed, 0, "closed", "tag 0")
			ranks.Expect(t, ranks.Failures(t, layout, ranks.ExceptOn(0, later(func(c *hier.Comm) { c.Abort(errors.New("why")) }), chain))[1:], hier.ErrPeerFailed, 0, "why")
			ranks.Expect(t, ranks.Failures(t, layout, ranks.ExceptOn(0, later(func(*hier.Comm) {}), chain), hier.WithTimeout(400*time.Millisecond), hier.WithLogger(zap.NewNop()))[1:],
				hier.ErrTimeout, 0, "did not make the call")
			ranks.Expect(t, ranks.Failures(t, layout, ranks.ExceptOn(0, func(ctx context.Context, c *hier.Comm) error {
				ctx, cancel := context.WithTimeout(ctx, 60*time.Millisecond)
				defer cancel()
				r := hier.StartSend(ctx, c, make([]byte, 1<<20), 2, 5)
				<-r.Done()
				return r.Wait()
			}, chain)), context.DeadlineExceeded, 0)

			// One rank's early departure must not hide another's failure.
			ranks.Expect(t, ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
				return []ranks.Body{later(func(c *hier.Comm) { c.Abort(errors.New("why")) }), chain, func(context.Context, *hier.Comm) error { return c.Close() }}[c.Rank()](ctx, c)
			})[1:2], hier.ErrPeerFailed, 0, "why")

			errs := ranks.Failures(t, layout, ranks.ExceptOn(0, func(ctx context.Context, c *hier.Comm) error {
				r := hier.StartRecv(ctx, c, []int{0}, 1, 0)
				return errors.Join(c.Close(), r.Wait(), hier.Send(ctx, c, []int{0}, 1, 0))
			}, func(context.Context, *hier.Comm) error { return nil }))
			if !errors.Is(errs[0], hier.ErrClosed) {
				t.Errorf("after Close: %v", errs[0])
			}
		})
	}
}
