package kernel

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// A kernel that reads or writes past the end of a buffer faults here.
func TestKernelsStopAtTheEndOfTheirBuffers(t *testing.T) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 4*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	for guard := 1; guard < 4 && err == nil; guard += 2 {
		err = unix.Mprotect(memory[guard*page:][:page], unix.PROT_NONE)
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, set := range available {
		table := set.table()
		for _, v := range allVariants() {
			r := table.reducer(v.op, v.in, v.out, 1)
			for count := 1; count < 140; count++ {
				src, dst := memory[page-count*r.InSize:page], memory[3*page-count*r.OutSize:3*page]
				dst[len(dst)-1] = 1
				if r.Apply([][]byte{dst}, [][]byte{src, src, src}[:1+count%3]); dst[len(dst)-1] != 0 {
					t.Fatalf("%s: %v of %d zeros has left out the last", set.name, v, count)
				}
			}
		}
	}
}
