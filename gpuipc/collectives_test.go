package gpuipc_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// smallChunks takes short vectors through many chunks and windows.
var smallChunks = []string{"HIER_CHUNK=512"}

const (
	longest    = 100 << 10 // the most bytes in a vector: three windows and a bit
	guardBytes = 64
	arenaBytes = 2 << 20
)

// arenas has memory of each kind, and the inputs that are copied there.
type arenas struct {
	kinds  [numKinds]gpuBytes
	inputs gpuBytes
}

func newArenas(ctx context.Context, r *rank) (a arenas, err error) {
	a.inputs, err = gpuipc.Alloc[byte](ctx, r.Comm, arenaBytes)
	for kind := 0; err == nil && kind < numKinds; kind++ {
		if kind == allocated {
			a.kinds[kind], err = gpuipc.Alloc[byte](ctx, r.Comm, arenaBytes)
		} else if a.kinds[kind], err = r.own(kind, arenaBytes); err == nil && kind != unregistered {
			err = gpuipc.Register(ctx, r.Comm, a.kinds[kind].Slice(100, 200))
		}
	}
	return a, err
}

func (a arenas) free(ctx context.Context, r *rank) (err error) {
	for kind := registered; err == nil && kind < numKinds; kind++ {
		if kind != unregistered {
			err = gpuipc.Unregister(ctx, r.Comm, a.kinds[kind])
		}
		if err == nil {
			err = r.free(a.kinds[kind])
		}
	}
	return cmp.Or(err, gpuipc.Free(ctx, r.Comm, a.inputs))
}

// A trial is one call on one rank. Its buffers lie in an image of the memory, with guards around them.
type trial struct {
	call.Signature
	kind, skew int // of the memory, and its offset in elements
	inPlace    bool
	atOnce     bool
	stream     gpuipc.Stream
}

// run returns the call's output, and checks that nothing else changed.
func (k trial) run(ctx context.Context, r *rank, a arenas, input []byte) ([]byte, error) {
	whole, at := k.Bytes(r.Size()), guardBytes+k.skew*k.Type.Size()
	before := bytes.Repeat([]byte{0x5A}, 2*(at+whole+guardBytes))
	memory := a.kinds[k.kind].Slice(0, len(before))
	c := inPlace(k.Signature, r.Rank(), memory.Slice(at, at+whole))
	c.Stream, c.AtOnce = k.stream, k.atOnce
	if !k.inPlace && k.Kind != call.Bcast {
		c.Src = memory.Slice(2*at+whole, 2*at+whole+c.Src.Len())
	}
	in := func(image []byte, b gpuBytes) []byte { return image[b.Addr()-memory.Addr():][:b.Len()] }
	copy(in(before, c.Src), input)

	// The input is still queued when the call is made, and nothing waits between the call and the reading.
	inputs, after := a.inputs.Slice(0, len(before)), make([]byte, len(before))
	err := cmp.Or(gpuipc.Upload(ctx, r.Comm, inputs, before, k.stream), r.queueCopy(memory, inputs, k.stream),
		c.Run(ctx, r.Comm), r.queueCopy(inputs, memory, k.stream), gpuipc.Download(ctx, r.Comm, after, inputs, k.stream))
	output := slices.Clone(in(after, c.Dst))
	if k.Includes(k.Kind.Receivers(), r.Rank()) {
		copy(in(before, c.Dst), output)
	}
	if err == nil && !bytes.Equal(before, after) {
		err = fmt.Errorf("%+v wrote outside its output", k)
	}
	return output, err
}

// randomTrial draws the call from what all ranks share, and the buffers from the rank's own.
func randomTrial(r *rank, kind call.Kind, shared, own *rand.Rand) (k trial) {
	for fit := false; !fit; fit = coll.CheckOnGPU(k.Signature) == nil && k.CheckOp() == nil {
		k.Signature = call.Signature{Kind: kind, Type: kernel.Type(shared.IntN(int(kernel.NumTypes)))}
		if k.Kind.Reduces() {
			k.Op = kernel.Op(shared.IntN(int(kernel.NumOps)))
		}
	}
	if k.Kind.Rooted() {
		k.Root = int16(shared.IntN(r.Size()))
	}
	most := k.Type.Count(longest) / k.Kind.Blocks(r.Size())
	k.Count = int64(shared.IntN([]int{3, 70, most / 10, most, most}[shared.IntN(5)]))
	k.inPlace, k.stream = own.IntN(2) == 0, []gpuipc.Stream{0, r.stream}[own.IntN(2)]
	switch shared.IntN(3) {
	case 0:
		k.kind, k.skew = own.IntN(2), shared.IntN(9) // no rank stages, and wide loads can start at the same element
	case 1:
		k.kind, k.skew, k.atOnce = own.IntN(numKinds), own.IntN(9), own.IntN(2) == 0
	default:
		k.kind, k.atOnce = unregistered, true
	}
	return k
}

var randomCalls = register("random-calls", matchOracle)

func matchOracle(ctx context.Context, r *rank) error {
	a, err := newArenas(ctx, r)
	if err != nil {
		return err
	}
	rounds, _ := strconv.Atoi(r.args[0])
	kinds := call.Kinds(call.Pipelined)
	if slices.Contains(r.args, "blockwise") {
		kinds = call.Kinds(call.Blockwise)
	}
	shared, own := rand.New(rand.NewPCG(1, uint64(r.Size()))), rand.New(rand.NewPCG(2, uint64(r.Rank())))
	for i := range rounds {
		k := randomTrial(r, kinds[i%len(kinds)], shared, own)
		known := oracle.Case{Signature: k.Signature, Size: r.Size(), Seed: uint64(i)}
		_, length := known.Lengths()
		input := make([]byte, length)
		known.Filler(r.Rank())(input)
		output, err := k.run(ctx, r, a, input)
		if err != nil {
			return err
		}
		if wrong := known.Wrong(r.Rank(), output); wrong > 0 {
			return fmt.Errorf("%d wrong elements from %v, in call %d", wrong, k.Signature, i)
		}
	}
	e, err := r.Explain(hier.Call{Collective: "allreduce", Count: 1 << 20, Alloc: true})
	fmt.Print(e)
	return cmp.Or(err, a.free(ctx, r))
}

func TestCollectivesMatchTheOracle(t *testing.T) {
	for _, layout := range []string{"1", "4", "2x2", "3,1,2", "2x3:cyclic", "3x1"} {
		t.Run(layout, func(t *testing.T) { run(t, layout, smallChunks, append(randomCalls, "25")...) })
	}
}

func TestGatherScatterAndAlltoallMatchTheOracle(t *testing.T) {
	for _, layout := range []string{"1", "4", "3,1,2"} {
		t.Run(layout, func(t *testing.T) { run(t, layout, smallChunks, append(randomCalls, "30", "blockwise")...) })
	}
}

func TestRanksShareOneGPU(t *testing.T) {
	output := run(t, "3", []string{"CUDA_VISIBLE_DEVICES=0"}, append(randomCalls, "25")...)
	testkit.Contains(t, output, "through CUDA IPC")
}

// sameBits compares with hier on random bits, which hold NaNs, infinities, zeros and subnormals.
var sameBits = register("same-bits", func(ctx context.Context, r *rank) error {
	a, err := newArenas(ctx, r)
	if err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(3, uint64(r.Rank())))
	for i := range int(kernel.NumTypes) * int(kernel.NumOps) {
		s := call.Signature{Kind: call.Allreduce, Type: kernel.Type(i / int(kernel.NumOps)), Op: kernel.Op(i) % kernel.NumOps, Count: 3001}
		if coll.CheckOnGPU(s) != nil || s.CheckOp() != nil || s.Type.IsHalf() && slices.Contains(r.args, "no-halves") {
			continue
		}
		input, want := make([]byte, s.Bytes(1)), make([]byte, s.Bytes(1))
		for j := range raw.As[uint16](input) {
			raw.As[uint16](input)[j] = []uint16{0, 0, 0x8000, 0x7C00, 0x7F80, uint16(random.Uint32())}[min(5, random.IntN(12))]
		}
		got, err := trial{Signature: s, kind: i % numKinds, stream: r.stream}.run(ctx, r, a, input)
		if err := cmp.Or(err, bind.Call(ctx, r.host, s, want, input)()); err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return fmt.Errorf("%v has other bits than on the host", s)
		}
	}
	return a.free(ctx, r)
})

func TestBitsAreThoseOfHier(t *testing.T) {
	// In these layouts, the order of hier's sum does not depend on the algorithm.
	run(t, "3", smallChunks, sameBits...)
	run(t, "2x2", smallChunks, append(sameBits, "no-halves")...) // hier may round those on each of two nodes
	output := run(t, "3,2", append([]string{"HIER_REPRODUCIBLE=on", "HIER_LOG=info"}, smallChunks...), sameBits...)
	testkit.Contains(t, output, "through the host: HIER_REPRODUCIBLE is on")
}

var roundedOnce = register("rounded-once", func(ctx context.Context, r *rank) error {
	// In bfloat16, 256 + 1 is 256.
	b, err := filled(ctx, r, hier.NewBFloat16([]float32{256, 1, 1, 0, 0, 0}[r.Rank()]))
	return cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, b, b, hier.Sum, r.stream), holds(ctx, r, b, hier.NewBFloat16(258)))
})

func TestHalfFloatsAreRoundedOnce(t *testing.T) {
	run(t, "3", nil, roundedOnce...)
	run(t, "3x2", nil, roundedOnce...)
}

// backToBack chains calls on two streams with no wait, so that each finds the staging buffer in use.
var backToBack = register("back-to-back", func(ctx context.Context, r *rank) error {
	const count, calls = 20000, 6
	memory, err := r.own(unregistered, 2*4*count)
	both := gpuipc.At[int32](memory.Addr(), 2*count)
	if err := cmp.Or(err, gpuipc.Upload(ctx, r.Comm, both, slices.Repeat([]int32{1}, 2*count), 0)); err != nil {
		return err
	}
	want := int32(1)
	for i := range 2 * calls {
		half := both.Slice(i%2*count, i%2*count+count)
		err = cmp.Or(err, gpuipc.Allreduce(ctx, r.Comm, half, half, hier.Sum, []gpuipc.Stream{0, r.stream}[i%2]))
		want *= int32(1 + i%2*(r.Size()-1))
	}
	return cmp.Or(err, r.Wait(ctx, 0), holds(ctx, r, both, slices.Repeat([]int32{want}, 2*count)...), r.free(memory))
})

func TestCallsOnTwoStreamsStayInOrder(t *testing.T) {
	run(t, "3", smallChunks, backToBack...)
	run(t, "2x2", smallChunks, backToBack...)
}
