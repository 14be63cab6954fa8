package gpuipc_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

func noise(length int, seeds ...int) []byte {
	var seed [32]byte
	copy(seed[:], fmt.Sprint(seeds))
	b := make([]byte, length)
	_, _ = rand.NewChaCha8(seed).Read(b) // it never fails
	return b
}

func spanOf(b gpuBytes) gpu.Span {
	return gpu.Span{Start: cuda.Ptr(b.Addr()), Count: b.Len(), Type: kernel.Uint8}
}

// randomExchanges has all ranks draw the same list of messages, with few tags, and each make its own in one call.
var randomExchanges = register("random-exchanges", func(ctx context.Context, r *rank) error {
	a, err := newArenas(ctx, r)
	rounds, _ := strconv.Atoi(r.args[0])
	shared, own := rand.New(rand.NewPCG(4, uint64(r.Size()))), rand.New(rand.NewPCG(5, uint64(r.Rank())))
	for round := 0; err == nil && round < rounds; round++ {
		memory, stream := a.kinds[own.IntN(numKinds)], []gpuipc.Stream{0, r.stream}[own.IntN(2)]
		var messages []gpucall.Message
		var before, want []byte
		add := func(sends bool, peer, tag int, data []byte) {
			guard := bytes.Repeat([]byte{0x5A}, own.IntN(20))
			at := len(before) + len(guard)
			messages = append(messages, gpucall.Message{Sends: sends, Peer: peer, Tag: tag, Data: spanOf(memory.Slice(at, at+len(data)))})
			want = slices.Concat(want, guard, data)
			if !sends {
				data = make([]byte, len(data))
			}
			before = slices.Concat(before, guard, data)
		}
		for i := range shared.IntN(6 * r.Size()) {
			from, to, tag := shared.IntN(r.Size()), shared.IntN(r.Size()), []int{0, 1<<31 - 1}[shared.IntN(2)]
			data := noise([]int{0, 512, 8192, shared.IntN(100), shared.IntN(30000)}[shared.IntN(5)], round, i)
			if from == r.Rank() {
				add(true, to, tag, data)
			}
			if to == r.Rank() {
				add(false, from, tag, data)
			}
		}
		memory, inputs := memory.Slice(0, len(before)), a.inputs.Slice(0, len(before))
		err = cmp.Or(gpuipc.Upload(ctx, r.Comm, inputs, before, stream), r.queueCopy(memory, inputs, stream),
			r.Core().Exchange(ctx, call.SendRecv, messages, cuda.Stream(stream)), r.queueCopy(inputs, memory, stream),
			r.Wait(ctx, stream), holds(ctx, r, inputs, want...))
	}
	return cmp.Or(err, a.free(ctx, r))
})

func TestAnyMessagesInOneCall(t *testing.T) {
	for _, layout := range []string{"1", "3", "2,1,2"} {
		t.Run(layout, func(t *testing.T) { run(t, layout, smallChunks, append(randomExchanges, "12")...) })
	}
	run(t, "2", append([]string{"HIER_GPU_IPC=off", "GOMAXPROCS=1"}, smallChunks...), append(randomExchanges, "12")...)
}

var typedMessages = register("typed-messages", func(ctx context.Context, r *rank) error {
	me, next, previous := r.Rank(), (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
	b, err := filled(ctx, r, complex(float64(me), 1), 0)
	own, got := b.Slice(0, 1), b.Slice(1, 2)
	from := func(rank int) error { return holds(ctx, r, got, complex(float64(rank), 1)) }
	err = cmp.Or(err, gpuipc.SendRecv(ctx, r.Comm, got, previous, own, next, 1, r.stream), from(previous),
		gpuipc.SendRecv(ctx, r.Comm, got, me, own, me, 1, r.stream), from(me))

	// Rank 0's two halves of a SendRecv do not wait for each other: its receive is sent only after its send has gone round.
	if me == 0 {
		err = cmp.Or(err, gpuipc.SendRecv(ctx, r.Comm, got, previous, own, next, 2, r.stream))
	} else {
		err = cmp.Or(err, gpuipc.Recv(ctx, r.Comm, got, previous, 2, r.stream), gpuipc.Send(ctx, r.Comm, got, next, 2, r.stream))
	}
	if err := cmp.Or(err, from(0)); err != nil {
		return err
	}

	if me > 0 {
		return gpuipc.Send(ctx, r.Comm, own, 0, 3, r.stream)
	}
	senders, value := 0, make([]complex128, 1)
	for range r.Size() - 1 {
		err = cmp.Or(err, gpuipc.Recv(ctx, r.Comm, got, hier.AnySource, 3, r.stream), gpuipc.Download(ctx, r.Comm, value, got, r.stream))
		senders |= 1 << int(real(value[0]))
	}
	if err == nil && senders != 1<<r.Size()-2 {
		err = fmt.Errorf("the messages came from the ranks %b", senders)
	}
	return err
})

func TestRingsSelfSendsAndAnySource(t *testing.T) { run(t, "2x2", nil, typedMessages...) }

// manyGoroutines has more rings of messages than there are links, beside collectives that map and unmap memory.
var manyGoroutines = register("many-goroutines", func(ctx context.Context, r *rank) error {
	const rings, rounds, length = 6, 4, 9000
	a, err := newArenas(ctx, r)
	if err != nil {
		return err
	}
	errs := make([]error, rings)
	var all sync.WaitGroup
	for ring := range rings {
		all.Go(func() {
			distance, memory := 1+ring%(r.Size()-1), a.kinds[ring%numKinds].Slice(2*ring*length, 2*(ring+1)*length)
			from, to := (r.Rank()+r.Size()-distance)%r.Size(), (r.Rank()+distance)%r.Size()
			src, dst, got := memory.Slice(0, length), memory.Slice(length, 2*length), make([]byte, length)
			stream, err := r.NewStream()
			for round := 0; err == nil && round < rounds; round++ {
				err = cmp.Or(gpuipc.Upload(ctx, r.Comm, src, noise(length, r.Rank(), ring, round), stream),
					gpuipc.SendRecv(ctx, r.Comm, dst, from, src, to, ring, stream), gpuipc.Download(ctx, r.Comm, got, dst, stream))
				if err == nil && !bytes.Equal(got, noise(length, from, ring, round)) {
					err = fmt.Errorf("wrong elements in ring %d, round %d", ring, round)
				}
			}
			errs[ring] = err
		})
	}
	for range rounds {
		b, fillErr := filled(ctx, r, slices.Repeat([]int32{1}, 100*r.Size())...)
		err = cmp.Or(err, fillErr, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), gpuipc.Alltoall(ctx, r.Comm, b, b, r.stream),
			holds(ctx, r, b, slices.Repeat([]int32{int32(r.Size())}, b.Len())...), gpuipc.Free(ctx, r.Comm, b))
	}
	all.Wait()
	return cmp.Or(err, errors.Join(errs...), a.free(ctx, r))
})

func TestMessagesOfManyGoroutinesBesideCollectives(t *testing.T) {
	run(t, "2,1,1", smallChunks, manyGoroutines...)
}

var varyingBlocks = register("varying-blocks", func(ctx context.Context, r *rank) error {
	mapped, err := gpuipc.Alloc[byte](ctx, r.Comm, arenaBytes)
	plain, plainErr := r.own(unregistered, arenaBytes)
	block := func(from, to int) []byte { return noise((from+2*to)%4*3001, from, to) }
	args := &call.Args{Kind: call.AlltoallV, Type: kernel.Uint8}
	var input, want []byte
	for other := range r.Size() {
		input, args.SrcCounts = append(input, block(r.Rank(), other)...), append(args.SrcCounts, len(block(r.Rank(), other)))
		want, args.DstCounts = append(want, block(other, r.Rank())...), append(args.DstCounts, len(block(other, r.Rank())))
	}
	src, dst := []gpuBytes{mapped, plain}[r.Rank()%2].Slice(1, 1+len(input)), mapped.Slice(longest, longest+len(want))
	alltoallV := func() error {
		return r.Run(ctx, gpucall.Collective{Args: *args, Dst: spanOf(dst), Src: spanOf(src), Stream: cuda.Stream(r.stream)})
	}
	if err := cmp.Or(err, plainErr, gpuipc.Upload(ctx, r.Comm, src, input, r.stream), alltoallV(), holds(ctx, r, dst, want...)); err != nil {
		return err
	}

	zeros := make([]byte, len(want))
	if r.Rank() == 1 {
		args.SrcCounts[0], args.SrcCounts[1] = args.SrcCounts[0]+1, args.SrcCounts[1]-1
	}
	return cmp.Or(gpuipc.Upload(ctx, r.Comm, dst, zeros, r.stream), expect(alltoallV(), hier.ErrMismatch, 1, "the counts must agree"),
		holds(ctx, r, dst, zeros...), r.free(plain))
})

func TestAlltoallV(t *testing.T) { run(t, "3,1", smallChunks, varyingBlocks...) }
