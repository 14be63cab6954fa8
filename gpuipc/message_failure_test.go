package gpuipc_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// senderMistakes are what rank 0 does while the others receive 8 elements from it with tag 7.
var senderMistakes = []mistake{
	{hier.ErrMismatch, "rank 0 sent 7 float32, but rank 1 had 8 float32 with tag 7 to receive from rank 0", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Send(ctx, c, b.Slice(0, 7), 1, 7, 0)
	}},
	{hier.ErrMismatch, "rank 0 sent 8 int32, but rank 2 had 8 float32", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Send(ctx, c, gpuipc.At[int32](b.Addr(), 8), 2, 7, 0)
	}},
	{hier.ErrInvalid, "-2 is not a tag", func(ctx context.Context, c *gpuipc.Comm, b floats) error { return gpuipc.Send(ctx, c, b, 1, -2, 0) }},
	{hier.ErrInvalid, "3 is not a rank", func(ctx context.Context, c *gpuipc.Comm, b floats) error { return gpuipc.Recv(ctx, c, b, 3, 7, 0) }},
	{hier.ErrInvalid, "is not a rank", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Send(ctx, c, b, hier.AnySource, 7, 0)
	}},
	{hier.ErrInvalid, "context is nil", func(_ context.Context, c *gpuipc.Comm, b floats) error {
		var none context.Context
		return gpuipc.Send(none, c, b, 1, 7, 0)
	}},
	{hier.ErrInvalid, "not GPU memory", func(ctx context.Context, c *gpuipc.Comm, _ floats) error {
		return gpuipc.Send(ctx, c, gpuipc.At[float32](raw.Address(make([]byte, 1<<16)), 8), 1, 7, 0)
	}},
	{hier.ErrInvalid, "being captured", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.Send(ctx, c, b, 1, 7, captured)
	}},
	{hier.ErrInvalid, "overlaps another", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		return gpuipc.SendRecv(ctx, c, b.Slice(7, 8), 1, b, 1, 7, 0)
	}},
	{hier.ErrInvalid, "overlaps the buffer that receives it", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		sent := make(chan error)
		go func() { sent <- gpuipc.Send(ctx, c, b, 0, 7, 0) }()
		return errors.Join(gpuipc.Recv(ctx, c, b, 0, 7, 0), <-sent)
	}},
	{hier.ErrInvalid, "it must have a multiple of 3", func(ctx context.Context, c *gpuipc.Comm, b floats) error { return gpuipc.Alltoall(ctx, c, b, b, 0) }},
	{context.Canceled, "canceled", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		ctx, cancel := context.WithCancel(ctx)
		time.AfterFunc(5*time.Millisecond, cancel)
		return gpuipc.SendRecv(ctx, c, b.Slice(0, 4), 1, b.Slice(4, 8), 2, 8, 0)
	}},
	{hier.ErrPeerFailed, "the loss is NaN", func(ctx context.Context, c *gpuipc.Comm, b floats) error {
		time.AfterFunc(5*time.Millisecond, func() { c.Abort(errors.New("the loss is NaN")) })
		return gpuipc.Send(ctx, c, b, 1, 8, 0)
	}},
}

var makeSenderMistakes = register("sender-mistakes", func(ctx context.Context, r *rank) error {
	return tryEach(ctx, r, senderMistakes, slices.Repeat([]float32{float32(r.Rank())}, 8), func(mistake mistake, b floats) (err error) {
		if err := hier.Barrier(ctx, r.host); err != nil {
			return err
		}
		if r.Rank() == 0 {
			err = mistake.make(ctx, r.Comm, b)
		} else {
			err = gpuipc.Recv(ctx, r.Comm, b, 0, 7, 0)
		}
		return cmp.Or(expect(err, mistake.kind, 0, "gpuipc: ", mistake.says), expect(gpuipc.Bcast(ctx, r.Comm, b, 0, 0), mistake.kind, 0),
			expect(gpuipc.Recv(ctx, r.Comm, b, 0, 7, 0), mistake.kind, 0))
	}, func(b floats) error { return gpuipc.Send(ctx, r.Comm, b, 0, 7, 0) })
})

func TestAMistakeInAMessageFailsAll(t *testing.T) { run(t, "2,1", smallChunks, makeSenderMistakes...) }

var blocksDiffer = register("blocks-differ", func(ctx context.Context, r *rank) error {
	values := []int32{int32(r.Rank()), 5, 6, 7, 8, 9}
	b, err := filled(ctx, r, values...)
	blocks := b.Slice(0, 6-3*(r.Rank()/2))
	return cmp.Or(err, expect(gpuipc.Alltoall(ctx, r.Comm, blocks, blocks, r.stream), hier.ErrMismatch, 2, "Alltoall(1 int32 a rank, on a GPU)"), holds(ctx, r, b, values...))
})

func TestAnAlltoallMistakeLeavesDst(t *testing.T) { run(t, "2,1", smallChunks, blocksDiffer...) }

// lateFailure has the sender fail once the two have met.
var lateFailure = register("late-failure", func(ctx context.Context, r *rank) error {
	b, err := filled[float32](ctx, r, 1)
	if r.Rank() == 1 {
		return cmp.Or(err, expect(gpuipc.Recv(ctx, r.Comm, b, 0, 0, r.stream), hier.ErrPeerFailed, 0, "refuses this write"))
	}
	signalsUntilOneFails.Store(1)
	if err == nil && gpuipc.Send(ctx, r.Comm, b, 1, 0, r.stream) == nil {
		err = errors.New("the send has not failed")
	}
	return err
})

func TestAReceiveFailsWithItsSend(t *testing.T) { run(t, "2", nil, lateFailure...) }

var dieInAMessage = register("die-in-a-message", func(ctx context.Context, r *rank) error {
	memory, err := r.own(unregistered, 120000)
	dst, src := memory.Slice(0, 60000), memory.Slice(60000, 120000)
	fmt.Println("running")
	for err == nil {
		if r.Rank() == 1 {
			err = gpuipc.Pack(r.Comm, src.Slice(0, 1), dst, gpuipc.Strided(1, 1, 1), r.stream)
		}
		if r.args[0] == "alltoall" {
			err = cmp.Or(err, gpuipc.Alltoall(ctx, r.Comm, dst, src, r.stream))
		} else {
			err = cmp.Or(err, gpuipc.SendRecv(ctx, r.Comm, dst, (r.Rank()+1)%r.Size(), src, (r.Rank()+r.Size()-1)%r.Size(), 0, r.stream))
		}
		err = cmp.Or(err, r.Wait(ctx, r.stream))
	}
	return report(expect(err, hier.ErrPeerFailed, 1))
})

func TestADeathInAMessageIsNamed(t *testing.T) {
	t.Parallel()
	for name, setUp := range map[string]struct {
		layout, call string
		driver       func(testing.TB) []string
		env          []string
	}{
		"in a ring":                    {"2,1", "ring", standin.UnlessRealGPU, nil},
		"in an Alltoall":               {"1,2", "alltoall", standin.UnlessRealGPU, nil},
		"with its kernel still queued": {"2", "ring", standin.Env, []string{"STANDIN_STALL=1"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ranks := testkit.StartRanks(t, setUp.layout, slices.Concat(setUp.driver(t), setUp.env, smallChunks), append(dieInAMessage, setUp.call)...)
			ranks.Await("running")
			time.Sleep(50 * time.Millisecond)
			ranks[1].Kill()
			awaitReports(t, slices.Delete(ranks, 1, 2))
		})
	}
}

// stallMessage has rank 0 send to rank 1, which does not play its part.
var stallMessage = register("stall-message", func(ctx context.Context, r *rank) error {
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 100)
	if err != nil {
		return err
	}
	stall := func() error {
		return gpuipc.Pack(r.Comm, b.Slice(0, 1), b.Slice(1, 2), gpuipc.Strided(1, 1, 1), r.stream)
	}
	how := r.args[0]
	if r.Rank() == 1 {
		switch how {
		case "left":
			return r.Close()
		case "closed behind a kernel":
			fmt.Println(gpuipc.Recv(ctx, r.Comm, b, 0, 7, r.stream))
		}
		time.Sleep(testkit.Patience)
	}
	want, culprit, says := hier.ErrClosed, -1, "closed"
	switch how {
	case "absent":
		want, culprit, says = hier.ErrTimeout, 1, "rank 0 had 100 float32 with tag 7 to send to rank 1 (a Send waits for its Recv"
	case "left":
		want, culprit, says = hier.ErrPeerFailed, 1, "must be sent and received before Close"
	case "closed behind a kernel":
		err = stall()
		fallthrough
	default:
		time.AfterFunc(50*time.Millisecond, func() { _ = r.Close() })
	}
	err = cmp.Or(err, gpuipc.Send(ctx, r.Comm, b, 1, 7, r.stream), r.Wait(ctx, r.stream))
	return report(expect(err, want, culprit, says))
})

func TestEveryWaitOfAMessageCanEnd(t *testing.T) {
	t.Parallel()
	awaitEachEnd(t, stallMessage, map[string][]string{
		"absent": {"HIER_TIMEOUT=2s"}, "closed": nil, "left": nil,
		"closed behind a kernel": {"STANDIN_STALL=1", "HIER_GPU_IPC=off"},
	})
}

// bystanderLeaves has rank 2 go, while a message between the others stays queued for longer than the failure model's grace.
var bystanderLeaves = register("bystander-leaves", func(ctx context.Context, r *rank) error {
	b, err := filled[float32](ctx, r, 1, 2)
	if err := cmp.Or(err, hier.Barrier(ctx, r.host)); err != nil || r.Rank() == 2 {
		return cmp.Or(err, r.host.Close())
	}
	time.Sleep(50 * time.Millisecond)
	err = cmp.Or(gpuipc.Pack(r.Comm, b.Slice(0, 1), b.Slice(1, 2), gpuipc.Strided(1, 1, 1), r.stream),
		gpuipc.SendRecv(ctx, r.Comm, b.Slice(0, 1), 1-r.Rank(), b.Slice(1, 2), 1-r.Rank(), 0, r.stream))
	brief, cancel := context.WithTimeout(ctx, 2*failure.Grace)
	defer cancel()
	return report(cmp.Or(err, expect(r.Wait(brief, r.stream), context.DeadlineExceeded, r.Rank())))
})

func TestMessagesOutliveOtherRanks(t *testing.T) {
	t.Parallel()
	awaitReports(t, testkit.StartRanks(t, "3", append(standin.Env(t), "STANDIN_STALL=1"), bystanderLeaves...)[:1])
}

// abortBehindMessages has rank 1 finish a Scatter and abort, while the others are receiving more messages from it than there are slots.
// They keep those going until their own Scatter ends, so that must not need one of their slots.
var abortBehindMessages = register("abort-behind-messages", func(ctx context.Context, r *rank) error {
	const messages = 40
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 4+messages)
	stuck, streamErr := r.NewStream()
	if err = cmp.Or(err, streamErr); err == nil && r.Rank() == 1 {
		err = gpuipc.Pack(r.Comm, b.Slice(4, 5), b.Slice(5, 6), gpuipc.Strided(1, 1, 1), stuck)
	}
	if err != nil {
		return err
	}
	errs := make([]error, messages)
	ends := func(err error) error { return expect(cmp.Or(err, r.Wait(ctx, stuck)), hier.ErrPeerFailed, 1, "enough") }
	var all sync.WaitGroup
	for i := range messages {
		switch part, to := b.Slice(4+i, 5+i), 2*(i%2); r.Rank() {
		case to:
			all.Go(func() { errs[i] = ends(gpuipc.Recv(ctx, r.Comm, part, 1, i, stuck)) })
		case 1:
			all.Go(func() {
				errs[i] = ends(gpuipc.Send(ctx, r.Comm, part, to, i, stuck))
			})
		}
	}
	time.Sleep(100 * time.Millisecond)
	err = gpuipc.Scatter(ctx, r.Comm, b.Slice(3, 4), b.Slice(0, 3), 2, r.stream)
	if r.Rank() == 1 {
		r.Abort(errors.New("enough"))
	}
	all.Wait()
	return report(cmp.Or(err, errors.Join(errs...)))
})

func TestMessagesCannotHoldUpACollective(t *testing.T) {
	t.Parallel()
	awaitReports(t, testkit.StartRanks(t, "1,1,1", append(standin.Env(t), "STANDIN_STALL=1"), abortBehindMessages...))
}

// The driver may wait for the whole GPU before it allocates or frees, and so for a message's peer.
var patternsBehindAMessage = register("patterns-behind-a-message", func(ctx context.Context, r *rank) error {
	pattern, patternErr := gpuipc.Indexed(ctx, r.Comm, []int{0}, 1)
	b, err := gpuipc.Alloc[float32](ctx, r.Comm, 2)
	err = cmp.Or(patternErr, err, gpuipc.Pack(r.Comm, b.Slice(0, 1), b.Slice(1, 2), gpuipc.Strided(1, 1, 1), r.stream),
		gpuipc.SendRecv(ctx, r.Comm, b.Slice(0, 1), 1-r.Rank(), b.Slice(1, 2), 1-r.Rank(), 0, r.stream), hier.Barrier(ctx, r.host))
	if err != nil {
		return err
	}
	r.Abort(errors.New("enough"))
	if r.Rank() == 0 {
		err = pattern.Free()
	} else {
		_, err = gpuipc.Indexed(ctx, r.Comm, []int{0}, 1)
	}
	return exitWith(cmp.Or(expect(err, hier.ErrPeerFailed, -1, "enough"), hier.Barrier(ctx, r.host)))
})

func TestPatternsWaitForMessages(t *testing.T) {
	t.Parallel()
	runOnStandIn(t, "2", []string{"STANDIN_STALL=1"}, patternsBehindAMessage...)
}
