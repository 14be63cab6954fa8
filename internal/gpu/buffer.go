package gpu

import (
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Span is some elements in a GPU's memory.
type Span struct {
	Start cuda.Ptr
	Count int
	Type  kernel.Type
}

func (s Span) bytes() int { return s.Count * s.Type.Size() }

// End is the address after the last element.
func (s Span) End() cuda.Ptr { return s.Start.Plus(s.bytes()) }

// Part is up to count elements, from first on.
func (s Span) Part(first, count int) Span {
	return Span{s.Start.Plus(first * s.Type.Size()), max(0, min(count, s.Count-first)), s.Type}
}

// Memory is the Span as a slice that the host must not read, for the checks of package call. Inspect must have passed it.
func (s Span) Memory() []byte {
	if s.Count == 0 {
		return nil
	}
	return raw.At(uintptr(s.Start), s.bytes())
}

// CheckStream refuses a stream of another context. It returns the number of the stream's capture, or 0.
func (n *Node) CheckStream(stream cuda.Stream) (capture uint64, err error) {
	context, err := n.Driver.ContextOf(stream)
	if err != nil {
		return 0, fmt.Errorf("stream %#x: %w", stream, err) // most often the fault of an earlier kernel
	} else if context != n.context {
		return 0, n.invalid("the stream is not in the primary context of GPU %d: make it after cudaSetDevice(%[1]d)", n.Ordinal)
	}
	id, isCapturing, err := n.Driver.Capture(stream)
	if isCapturing {
		return id + 1, err
	}
	return 0, err
}

// RefuseCapture is CheckStream for work that a graph cannot replay.
func (n *Node) RefuseCapture(stream cuda.Stream) error {
	capture, err := n.CheckStream(stream)
	if capture != 0 {
		return n.invalid("the stream is being captured, and a graph cannot replay the host's part of the call: make it outside the capture")
	}
	return err
}

// Inspect returns the allocation that holds a buffer. It refuses one that would
// make a kernel fault, since that ends all use of the GPU in this process.
func (n *Node) Inspect(name string, s Span) (a cuda.Allocation, err error) {
	switch alignment := gpukernel.Alignment(s.Type); {
	case s.Count < 0 || int64(s.Count) > call.MaxBytes/int64(s.Type.Size()):
		return a, n.invalid("%s has %d elements: use 0 or more, and no more than memory holds", name, s.Count)
	case s.Count == 0:
		return a, nil
	case s.Start%cuda.Ptr(alignment) != 0:
		return a, n.invalid("%s is at %#x, and a %v must be at a multiple of %d", name, s.Start, s.Type, alignment)
	}
	a, err = n.Driver.Inspect(s.Start)
	switch {
	case err != nil:
		return a, err
	case !a.OnDevice:
		return a, n.invalid("%s is at %#x, which is not GPU memory or has been freed; for host memory, use package hier", name, s.Start)
	case !a.Managed && a.Ordinal != n.Ordinal:
		return a, n.invalid("%s is on GPU %d and the communicator on GPU %d: allocate it there", name, a.Ordinal, n.Ordinal)
	case !a.Managed && a.Context != 0 && a.Context != n.context:
		return a, n.invalid("%s belongs to a context from cuCtxCreate: allocate it in the device's primary context", name)
	}
	end, err := n.reach(a, s.End())
	if err == nil && end < s.End() {
		return a, n.invalid("%s has %d bytes, and its allocation ends after %d: give the length in elements", name, s.bytes(), end-s.Start)
	}
	if err != nil || !mayBeVirtual(a) {
		return a, err
	}
	last, err := n.Driver.Inspect(s.End() - 1)
	if err == nil && !last.OnDevice {
		err = n.invalid("%s has %d bytes, and the last lies where no memory is mapped: give the length in elements", name, s.bytes())
	}
	return a, err
}

// mayBeVirtual reports whether the program may have mapped the memory itself. The driver
// then describes the range reserved for it, which may be longer or one of several.
func mayBeVirtual(a cuda.Allocation) bool { return a.OnDevice && !a.Exportable && !a.Managed }

// reach returns how far memory runs on from an allocation with no gap. It looks no further than limit.
func (n *Node) reach(a cuda.Allocation, limit cuda.Ptr) (end cuda.Ptr, err error) {
	for end = a.Base.Plus(a.Bytes); end < limit && mayBeVirtual(a); end = a.Base.Plus(a.Bytes) {
		if a, err = n.Driver.Inspect(end); err != nil || !mayBeVirtual(a) || a.Base.Plus(a.Bytes) <= end {
			break
		}
	}
	return end, err
}
