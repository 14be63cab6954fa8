package kernel

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// guarded returns at least size bytes between two pages that fault on any access.
func guarded(t *testing.T, size int) []byte {
	page := os.Getpagesize()
	size = (size + page - 1) / page * page
	memory, err := unix.Mmap(-1, 0, size+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[page:][:size], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return memory[page:][:size]
}

func tail(b []byte, size int) []byte { return b[len(b)-size:] }

func TestKernelsStopAtTheEndOfTheirBuffers(t *testing.T) {
	from, to := guarded(t, 4096), guarded(t, 4096)
	for _, set := range available {
		table := set.table()
		for _, v := range allVariants() {
			r := table.reducer(v.op, v.in, v.out, 1)
			for count := 1; count < 140; count++ {
				src, dst := tail(from, count*r.InSize), tail(to, count*r.OutSize)
				dst[len(dst)-1] = 1
				if r.Apply([][]byte{dst}, [][]byte{src, src, src}[:1+count%3]); dst[len(dst)-1] != 0 {
					t.Fatalf("%s: %v of %d zeros has left out the last", set.name, v, count)
				}
			}
		}
	}
}

func TestCodecsStayWithinTheirBuffers(t *testing.T) {
	const room = 8 * 4 * codecStep
	first, second, third := guarded(t, room), guarded(t, room), guarded(t, room)
	head := func(b []byte, size int) []byte { return b[:size] }
	eachCodec(t, func(t *testing.T, c *Codec) {
		for _, count := range codecCounts() {
			for _, end := range []func([]byte, int) []byte{head, tail} {
				size := count * c.typ.Size()
				values, addends, packed := end(first, size), end(second, size), end(third, c.PackedBytes(count))
				clear(values)
				c.Pack(packed, values, 1)
				for _, addends := range [][]byte{nil, addends} {
					if count > 0 {
						values[size-1] = 1
					}
					if c.Unpack(values, addends, packed); count > 0 && values[size-1] != 0 {
						t.Fatalf("unpacking %d zeros has left out the last", count)
					}
				}
			}
		}
	})
}
