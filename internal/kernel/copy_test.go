package kernel

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestCopyMovesExactlyItsSourceAtAnyLengthAndAlignment(t *testing.T) {
	source := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	for _, length := range []int{0, 1, 2048, 2049, 4099, 2 << 20, 2<<20 + 1} {
		for _, offsets := range [][2]int{{0, 0}, {15, 0}, {0, 15}, {64, 0}, {1001, 3}} {
			to, src := offsets[0], source[offsets[1]:][:length]
			dst := make([]byte, to+length+64)
			Copy(dst[to:], src)
			if !bytes.Equal(dst, slices.Concat(make([]byte, to), src, make([]byte, 64))) {
				t.Errorf("%d bytes, at the offsets %v, were copied wrongly", length, offsets)
			}
		}
	}
}

func TestCopyAllowsOverlap(t *testing.T) {
	for _, offsets := range [][2]int{{0, 100}, {100, 0}} {
		memory := make([]byte, 9000)
		_, _ = rand.NewChaCha8([32]byte{}).Read(memory)
		dst, src := memory[offsets[0]:][:8000], memory[offsets[1]:][:8000]
		want := slices.Clone(src)
		if Copy(dst, src); !bytes.Equal(dst, want) {
			t.Errorf("at the offsets %v, the copy overwrote its source too soon", offsets)
		}
	}
}
