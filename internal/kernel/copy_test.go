package kernel

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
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

func TestAStreamerCopiesExactlyItsBytesInBothWays(t *testing.T) {
	const room = 3 * minStream
	src, memory := awkward(rand.New(rand.NewPCG(3, 4)), room), make([]byte, 2*room)
	aligned := memory[cacheLine-raw.Address(memory)%cacheLine:]
	for i := range 200 {
		length, s := minStream-2+i*67, Streamer{copies: uint(i), streams: i%2 == 0}
		clear(memory)
		dst := aligned[i%50/49:]
		if s.Copy(dst, src[:length]); !bytes.Equal(dst[:length], src[:length]) || bytes.Count(dst[length:], []byte{0}) != len(dst)-length {
			t.Fatalf("the copy of %d bytes is wrong", length)
		}
	}
}
