package shm

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hiercoll/hiercoll/internal/wait"
)

func newRingEnds() (writer, reader *RingEnd) {
	memory, bell := make([]byte, RingBytes(64)), wait.Bell{Word: new(atomic.Uint32)}
	return NewRingEnd(memory, bell), NewRingEnd(memory, bell)
}

func TestARingDeliversAnyStreamInAnyPieces(t *testing.T) {
	want := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	writer, reader := newRingEnds()
	length := func(random *rand.Rand, most int) int { return min(most, random.IntN(1<<random.IntN(20))) }
	var ends sync.WaitGroup
	ends.Go(func() {
		random, w := rand.New(rand.NewPCG(1, 0)), new(wait.Waiter)
		for rest := want; len(rest) > 0; runtime.Gosched() {
			head := rest[:min(len(rest), random.IntN(300))]
			rest = rest[writer.Write(w, head, rest[len(head):][:length(random, len(rest)-len(head))]):]
			w.Moved()
		}
	})
	got, random, w := make([]byte, len(want)), rand.New(rand.NewPCG(2, 0)), new(wait.Waiter)
	for rest := got; len(rest) > 0; runtime.Gosched() {
		rest = rest[reader.Read(w, rest[:length(random, len(rest))]):]
		w.Moved()
	}
	if ends.Wait(); !bytes.Equal(got, want) || reader.HasCell() {
		t.Error("the stream has changed")
	}
}

func TestAFullRingRefusesCellsUntilOneIsDropped(t *testing.T) {
	for body, fit := range map[int]int{8: ringCells, minPiece: minBulk / minPiece} {
		writer, reader := newRingEnds()
		written := 0
		for writer.WriteCell([]byte{byte(written)}, bytes.Repeat([]byte{7}, body)) {
			written++
		}
		head, got := reader.PeekCell(1)
		if written != fit || head[0] != 0 || bytes.Count(got, []byte{7}) != body {
			t.Errorf("%d cells of %d bytes fit, and the first has %v and %d bytes", written, body, head, len(got))
		}
		if reader.DropCell(); !writer.WriteCell([]byte{0}, make([]byte, body)) {
			t.Errorf("there is no room for %d bytes after a cell was dropped", body)
		}
	}
}
