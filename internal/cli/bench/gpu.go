package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
)

// A GPU is rank 0's.
type GPU struct {
	Name string `json:"name"`
	// CopyGBps is the rate at which it copies the longest vector within its own memory.
	CopyGBps float64 `json:"copy_gbps"`
}

func (g *GPU) describe(alloc bool) string {
	memory := "memory from cuMemAlloc, not registered,"
	if alloc {
		memory = "memory from gpuipc.Alloc"
	}
	return fmt.Sprintf("%s on %q, which copies %.1f GB/s", memory, g.Name, g.CopyGBps)
}

func (r Request) checkOnGPU(s call.Signature) error {
	switch {
	case !r.OnGPU:
		return nil
	case r.CompareSHM:
		return errors.New("--compare-shm is for the host: with --device cuda, compare a run with --gpu-ipc off")
	}
	return coll.CheckOnGPU(s)
}

// onGPU is the GPU's copy of the measurer's memory, and what it takes to use it.
type onGPU struct {
	*gpuipc.Comm
	core   *gpucall.Comm
	stream gpuipc.Stream
	memory gpuipc.Buffer[byte]
	input  gpuipc.Buffer[byte] // what each call's input is rewritten from
}

func (m *measurer) prepareGPU(ctx context.Context) (*GPU, error) {
	ordinal, err := gpuipc.PickDevice(ctx, m.comm)
	if err != nil {
		return nil, err
	}
	g := new(onGPU)
	if g.Comm, err = gpuipc.New(ctx, m.comm, ordinal); err != nil {
		return nil, err
	}
	m.gpu, g.core = g, (*gpucall.Comm)(g.Comm)
	if g.stream, err = g.NewStream(); err != nil {
		return nil, err
	}
	all, err := g.alloc(ctx, len(m.memory)+len(m.whole), m.Alloc)
	if err != nil {
		return nil, err
	}
	g.memory, g.input = all.Slice(0, len(m.memory)), all.Slice(len(m.memory), all.Len())

	described := &GPU{Name: g.core.GPU().Name}
	if g.Rank() == 0 { // the others wait, since they may share its GPU
		described.CopyGBps, err = g.copyRate()
	}
	return described, cmp.Or(err, hier.Barrier(ctx, m.comm))
}

// alloc returns memory that lasts until the process ends.
func (g *onGPU) alloc(ctx context.Context, bytes int, mapped bool) (b gpuipc.Buffer[byte], err error) {
	if mapped {
		return gpuipc.Alloc[byte](ctx, g.Comm, bytes)
	}
	err = g.core.GPU().Within(func() error {
		p, err := g.core.GPU().Driver.Alloc(max(1, bytes))
		b = gpuipc.At[byte](uintptr(p), bytes)
		return err
	})
	return b, err
}

// copy returns when it is done. Nothing that waits for a peer may be queued.
func (g *onGPU) copy(dst, src gpuipc.Buffer[byte]) error {
	if src.Len() == 0 {
		return nil
	}
	stream, driver := cuda.Stream(g.stream), g.core.GPU().Driver
	return g.core.GPU().Within(func() error {
		return cmp.Or(driver.Copy(cuda.Ptr(dst.Addr()), cuda.Ptr(src.Addr()), src.Len(), stream), driver.Synchronize(stream))
	})
}

func (g *onGPU) copyRate() (float64, error) {
	times := make([]time.Duration, 5)
	for i := range times {
		start := time.Now()
		if err := g.copy(g.memory, g.input); err != nil {
			return 0, err
		}
		times[i] = time.Since(start)
	}
	slices.Sort(times)
	return float64(g.input.Len()) / float64(max(1, times[len(times)/2].Nanoseconds())), nil
}

// bind is comm.Comm.Bind for GPU memory.
func (g *onGPU) bind(ctx context.Context, s call.Signature, dst, src gpu.Span) func() error {
	stream := cuda.Stream(g.stream)
	if !s.Kind.Is(call.Pattern) {
		return func() error {
			return g.core.Run(ctx, gpucall.Collective{Args: *s.Args(nil, nil), Dst: dst, Src: src, Stream: stream})
		}
	}
	from, to := s.Neighbours(g.Rank(), g.Size())
	messages := []gpucall.Message{{Sends: true, Peer: to[0], Data: src}, {Peer: from, Data: dst}}
	if s.Kind == call.SendRecv || from == g.Rank() {
		return func() error { return g.core.Exchange(ctx, call.SendRecv, messages, stream) }
	}
	if from < g.Rank() {
		slices.Reverse(messages)
	}
	return func() error {
		return cmp.Or(g.core.Exchange(ctx, s.Kind, messages[:1], stream), g.core.Exchange(ctx, s.Kind, messages[1:], stream))
	}
}

// measureOnGPU makes the call on the GPU's copies of dst and src. Its time runs until the stream is done.
func (m *measurer) measureOnGPU(ctx context.Context, k oracle.Case, dst, src []byte) (*Result, error) {
	g := m.gpu
	onDevice := func(b []byte) gpuipc.Buffer[byte] {
		if len(b) == 0 {
			return gpuipc.Buffer[byte]{}
		}
		at := int(raw.Address(b) - raw.Address(m.memory))
		return g.memory.Slice(at, at+len(b))
	}
	gpuDst, gpuSrc, input := onDevice(dst), onDevice(src), g.input.Slice(0, len(src))
	span := func(b gpuipc.Buffer[byte]) gpu.Span {
		return gpu.Span{Start: cuda.Ptr(b.Addr()), Count: k.Type.Count(b.Len()), Type: k.Type}
	}
	k.Filler(g.Rank())(src)
	if err := cmp.Or(gpuipc.Upload(ctx, g.Comm, gpuDst, dst, g.stream), gpuipc.Upload(ctx, g.Comm, input, src, g.stream)); err != nil {
		return nil, err
	}
	run := g.bind(ctx, k.Signature, span(gpuDst), span(gpuSrc))
	var rewriteErr error
	typical, err := Time(ctx, m.comm, m.Warmups, cmp.Or(m.Iterations, Iterations(k.Bytes(k.Size))),
		func() { rewriteErr = g.copy(gpuSrc, input) },
		func() error {
			if err := cmp.Or(rewriteErr, run()); err != nil {
				return err
			}
			return g.Wait(ctx, g.stream)
		})
	if err != nil {
		return nil, err
	}
	if err := gpuipc.Download(ctx, g.Comm, dst, gpuDst, g.stream); err != nil {
		return nil, err
	}
	return m.complete(ctx, m.comm, g.Explain, k, dst, newResult(k.Signature, k.Size, typical))
}
