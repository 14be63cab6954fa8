package hier_test

import (
	"testing"

	"github.com/hiercoll/hiercoll/hier"
)

// On one rank, a call costs only its checks and bookkeeping.
func BenchmarkOverhead(b *testing.B) {
	c, err := hier.Init(b.Context())
	ctx, values := b.Context(), make([]float32, 2)
	for err == nil && b.Loop() {
		err = hier.Allreduce(ctx, c, values, values, hier.Sum)
	}
	if err != nil || c.Close() != nil {
		b.Fatal(err)
	}
}
