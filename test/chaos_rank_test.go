package test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

const chaosBytes = 1 << 20

// chaosRank makes random calls and checks each, until one fails.
var chaosRank = testkit.Register("chaos", func(ctx context.Context, args []string) error {
	seed, _ := strconv.ParseUint(args[0], 10, 64)
	s := newScenario(seed, args[1])
	world, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	// Start-up keeps the long timeout: the machine may be slow.
	timeout := 10 * time.Minute
	if s.fault == "stop" || s.cuts() {
		timeout = 1500 * time.Millisecond
	}
	told := testkit.Notify(syscall.SIGUSR1)
	private := make([]byte, chaosBytes)
	shared, err := hier.Alloc[byte](ctx, world, chaosBytes)
	c, dupErr := world.Dup(ctx, hier.WithTimeout(timeout))
	if err = errors.Join(err, dupErr); err == nil {
		fmt.Println("running")
		err = s.play(ctx, c, [][]byte{private, shared}, told)
	}
	kinds := map[string]error{"peer": hier.ErrPeerFailed, "timeout": hier.ErrTimeout, "mismatch": hier.ErrMismatch, "cancel": context.Canceled}
	for name, kind := range kinds {
		if errors.Is(err, kind) {
			fmt.Println("kind:", name)
		}
	}
	err = printCulprit(err)
	fmt.Println("ended at:", time.Now().UnixMicro())
	return errors.Join(err, s.staysAsFilled([][]byte{private, shared}, told), world.Close(), hier.Free(shared), testkit.Leftovers())
})

// staysAsFilled checks that nobody writes to the buffers of a call that has returned.
func (s scenario) staysAsFilled(buffers [][]byte, told <-chan os.Signal) error {
	filling := bytes.Repeat([]byte{0x5A}, chaosBytes)
	for _, buffer := range buffers {
		copy(buffer, filling)
	}
	if fmt.Println("refilled"); s.lingers {
		<-told
	}
	for _, buffer := range buffers {
		if !bytes.Equal(buffer, filling[:len(buffer)]) {
			return errors.New("WRONG: a buffer changed after its call had returned")
		}
	}
	return nil
}

func (s scenario) play(ctx context.Context, c *hier.Comm, buffers [][]byte, told <-chan os.Signal) error {
	isVictim := c.Rank() == s.victim
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if strike := map[string]func(){"cancel": cancel, "abort": func() { c.Abort(errors.New("chaos")) }}[s.fault]; isVictim && strike != nil {
		time.AfterFunc(s.after, strike)
	}
	random := rand.New(rand.NewPCG(s.seed, 1))
	for i := 0; s.fault != "loss" || i < 12; i++ {
		k := oracle.Case{Size: c.Size(), Seed: random.Uint64()}
		k.Kind, k.Type = oneOf(random, call.Pipelined), []kernel.Type{kernel.Float32, kernel.Int64, kernel.BFloat16}[random.IntN(3)]
		// Not every rank would notice a mismatch between two, and a rank that only sends may not notice one that leaves.
		if other := oneOf(random, call.Blockwise|call.Prefix|call.Pattern); random.IntN(2) == 0 && (!other.Is(call.Pattern) || i != s.atCall) {
			k.Kind = other
		}
		if k.Count = int64(k.Type.Count(random.IntN(chaosBytes>>(4*random.IntN(5)))) / k.Kind.Blocks(k.Size)); k.Kind.Rooted() {
			k.Root = int16(random.IntN(k.Size))
		}
		strikes := isVictim && i == s.atCall
		if strikes && s.fault == "leave" {
			return c.Close()
		} else if strikes && s.fault == "mismatch" {
			k.Count = 1 - min(1, k.Count)
		}
		if err := chaosCall(ctx, c, k, buffers[random.IntN(2)], random.IntN(16)); err != nil {
			return err
		}
		if s.pauses() && i%4 == 0 {
			if ends, err := hier.AllreduceValue(ctx, c, len(told), hier.Max); err != nil || ends > 0 {
				return err
			}
		}
	}
	return nil
}

func oneOf(random *rand.Rand, class call.Class) call.Kind {
	kinds := call.Kinds(class)
	return kinds[random.IntN(len(kinds))]
}

// chaosCall makes one call: mostly a blocking collective, and at times a started one, or one that makes something.
func chaosCall(ctx context.Context, c *hier.Comm, k oracle.Case, memory []byte, manner int) (err error) {
	dst, src := k.Signature.InPlace(c.Rank(), memory[:k.Bytes(k.Size)])
	if k.Kind == call.PingPong || k.Kind == call.SendRecv {
		src = make([]byte, len(dst))
	}
	k.Filler(c.Rank())(src)
	if manner < 2 && !k.Kind.Is(call.Pattern) {
		err = (*hier.Request)((*comm.Comm)(c).Start(ctx, k.Signature.Args(dst, src))).Wait()
	} else {
		err = bind.Call(ctx, c, k.Signature, dst, src)()
	}
	switch {
	case err != nil:
		return err
	case k.Wrong(c.Rank(), dst) > 0:
		return fmt.Errorf("WRONG RESULT of %v", k.Signature)
	case manner == 2:
		child, err := c.Split(ctx, c.Rank()%2, 0)
		return errors.Join(err, child.Close())
	case manner == 3:
		extra, err := hier.Alloc[byte](ctx, c, 5000)
		return errors.Join(err, hier.Free(extra))
	case manner == 4:
		extra, err := hier.ShareFrom(ctx, c, memory[:5000], int(k.Root))
		return errors.Join(err, hier.Free(extra))
	case manner == 5:
		counts := slices.Repeat([]int{int(k.Seed % 50_000)}, k.Size)
		return hier.AlltoallV(ctx, c, make([]byte, k.Size*counts[0]), counts, memory[:k.Size*counts[0]], counts)
	case manner == 6:
		return hier.AllreduceFunc(ctx, c, memory[:k.Count], memory[:k.Count], func(a, b byte) byte { return a + b })
	case manner == 7:
		extra, err := hier.Share(ctx, c, 5000, func([]byte) error { return nil })
		return errors.Join(err, hier.Free(extra))
	case manner == 8:
		dup, err := c.Dup(ctx)
		if err == nil {
			err = queueRequests(ctx, dup, memory)
		}
		return errors.Join(err, dup.Close())
	case manner == 9:
		return queueRequests(ctx, c, memory)
	}
	return nil
}

// queueRequests has several collectives and a message to all under way at once, each on its own part of memory.
func queueRequests(ctx context.Context, c *hier.Comm, memory []byte) (first error) {
	var requests []*hier.Request
	parts := slices.Collect(slices.Chunk(memory[:400_000], 100_000))
	for i, part := range parts[:3] {
		copy(part, bytes.Repeat([]byte{byte(i)}, len(part)))
		requests = append(requests, hier.StartAllreduce(ctx, c, part, part, hier.Sum))
	}
	if _, targets := (call.Signature{Kind: call.Multicast}).Neighbours(0, c.Size()); c.Rank() == 0 {
		requests = append(requests, hier.StartMulticast(ctx, c, parts[3], targets, 1))
	} else {
		requests = append(requests, hier.StartRecv(ctx, c, parts[3], 0, 1))
	}
	for i, r := range requests {
		err := r.Wait()
		if err == nil && i < 3 && bytes.Count(parts[i], []byte{byte(i * c.Size())}) != len(parts[i]) {
			return errors.New("WRONG RESULT of a queued Allreduce")
		}
		first = cmp.Or(first, err)
	}
	return first
}
