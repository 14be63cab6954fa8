package gpuipc

import (
	"fmt"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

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

// span drops the type parameter, for the untyped package gpucall.
func (b Buffer[T]) span() gpu.Span {
	return gpu.Span{Start: cuda.Ptr(b.address), Count: b.count, Type: kernel.TypeOf[T, hier.Float16, hier.BFloat16]()}
}
