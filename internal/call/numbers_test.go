package call_test

import (
	"testing"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// python/hiercoll/_batch.py hard-codes these numbers, and passes them to the Go library
// unchecked. If one changed here alone, PyTorch would silently get another operation.
func TestTheNumbersThatPythonReliesOn(t *testing.T) {
	wantNumbers(t, map[call.Kind]uint8{
		call.Allreduce: 0, call.Reduce: 1, call.Bcast: 2, call.Allgather: 3,
		call.ReduceScatter: 4, call.Barrier: 5, call.Gather: 6, call.Scatter: 7,
		call.AlltoallV: 23, call.AllgatherV: 24,
	})
	wantNumbers(t, map[kernel.Type]uint8{
		kernel.Int8: 0, kernel.Int16: 1, kernel.Int32: 2, kernel.Int64: 3,
		kernel.Uint8: 4, kernel.Uint16: 5, kernel.Uint32: 6, kernel.Uint64: 7,
		kernel.Float16: 8, kernel.BFloat16: 9, kernel.Float32: 10, kernel.Float64: 11,
		kernel.Complex64: 12, kernel.Complex128: 13,
	})
	wantNumbers(t, map[kernel.Op]uint8{
		kernel.Sum: 0, kernel.Avg: 1, kernel.Prod: 2, kernel.Min: 3,
		kernel.Max: 4, kernel.And: 5, kernel.Or: 6, kernel.Xor: 7,
	})
}

func wantNumbers[T ~uint8](t *testing.T, numbers map[T]uint8) {
	t.Helper()
	for value, want := range numbers {
		if uint8(value) != want {
			t.Errorf("%v is %d, but python/hiercoll/_batch.py has %d", value, uint8(value), want)
		}
	}
}
