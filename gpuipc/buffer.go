package gpuipc

import (
	"fmt"
	"reflect"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/hooks"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// maxBytes bounds a buffer: it is the most that a process can address.
const maxBytes = 1 << 47

// Number is the types that GPUs reduce. The calls that only copy take any [hier.Number].
type Number interface {
	~int32 | ~int64 | ~float32 | ~float64 | hier.Float16 | hier.BFloat16
}

// A Buffer is some elements in a GPU's memory. It is not a slice, since the host
// cannot read them. The zero Buffer is empty.
type Buffer[T hier.Number] struct {
	address uintptr
	count   int
}

// At returns the Buffer of n elements at a device pointer that the program got
// elsewhere: from cudaMalloc, cudaMallocManaged, a pool or a framework.
func At[T hier.Number](address uintptr, n int) Buffer[T] { return Buffer[T]{address, n} }

// Addr is the device pointer of the first element, for the program's own kernels.
func (b Buffer[T]) Addr() uintptr { return b.address }

// Len is the number of elements.
func (b Buffer[T]) Len() int { return b.count }

// Slice is b[from:to]. Like that, it panics if the range is not within b.
func (b Buffer[T]) Slice(from, to int) Buffer[T] {
	if from < 0 || to < from || to > b.count {
		panic(fmt.Sprintf("gpuipc: slice bounds [%d:%d] out of range with length %d", from, to, b.count))
	}
	return Buffer[T]{b.address + uintptr(from*raw.SizeOf[T]()), to - from}
}

// A span is a Buffer below the surface, where generics stop.
type span struct {
	start cuda.Ptr
	count int
	of    kernel.Type
}

func (b Buffer[T]) span() span {
	return span{cuda.Ptr(b.address), b.count, hooks.TypeOf(reflect.TypeFor[T]())}
}

func (s span) bytes() int    { return s.count * s.of.Size() }
func (s span) end() cuda.Ptr { return s.start.Plus(s.bytes()) }

func (s span) overlaps(other span) bool {
	return s.count > 0 && other.count > 0 && s.start < other.end() && other.start < s.end()
}

// inspect returns the allocation that holds a buffer. It refuses one that would
// make a kernel fault, since that ends all use of the GPU in this process.
func (c *Comm) inspect(name string, s span) (a cuda.Allocation, err error) {
	switch alignment := gpukernel.Alignment(s.of); {
	case s.count < 0 || int64(s.count) > maxBytes/int64(s.of.Size()):
		return a, c.invalid("%s has %d elements: use 0 or more, and no more than memory holds", name, s.count)
	case s.count == 0:
		return a, nil
	case s.start%cuda.Ptr(alignment) != 0:
		return a, c.invalid("%s is at %#x, and a %v must be at a multiple of %d", name, s.start, s.of, alignment)
	}
	a, err = c.driver.Inspect(s.start)
	switch {
	case err != nil:
		return a, err
	case !a.OnDevice:
		return a, c.invalid("%s is at %#x, which is not GPU memory or has been freed; for host memory, use package hier", name, s.start)
	case !a.Managed && a.Ordinal != c.ordinal:
		return a, c.invalid("%s is on GPU %d and the communicator on GPU %d: allocate it there", name, a.Ordinal, c.ordinal)
	case !a.Managed && a.Context != 0 && a.Context != c.context:
		return a, c.invalid("%s belongs to a context from cuCtxCreate: allocate it in the device's primary context", name)
	}
	end, err := c.reach(a, s.end())
	if err == nil && end < s.end() {
		return a, c.invalid("%s has %d bytes, and its allocation ends after %d: give the length in elements", name, s.bytes(), end-s.start)
	}
	if err != nil || !mayBeVirtual(a) {
		return a, err
	}
	last, err := c.driver.Inspect(s.end() - 1)
	if err == nil && !last.OnDevice {
		err = c.invalid("%s has %d bytes, and the last lies where no memory is mapped: give the length in elements", name, s.bytes())
	}
	return a, err
}

// mayBeVirtual reports whether the program may have mapped the memory itself. The driver
// then describes the range reserved for it, which may be longer or one of several.
func mayBeVirtual(a cuda.Allocation) bool { return a.OnDevice && !a.Exportable && !a.Managed }

// reach returns how far memory runs on from an allocation with no gap. It looks no further than limit.
func (c *Comm) reach(a cuda.Allocation, limit cuda.Ptr) (end cuda.Ptr, err error) {
	for end = a.Base.Plus(a.Bytes); end < limit && mayBeVirtual(a); end = a.Base.Plus(a.Bytes) {
		if a, err = c.driver.Inspect(end); err != nil || !mayBeVirtual(a) || a.Base.Plus(a.Bytes) <= end {
			break
		}
	}
	return end, err
}
