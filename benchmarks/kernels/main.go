//go:build cgo && system

// Command kernels times each vector kernel against `gcc -O3 -march=native` on the
// same loop. Build it where it runs: go run -tags system ./benchmarks/kernels
package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

type variant struct {
	op kernel.Op
	t  kernel.Type
}

func variants() (all []variant) {
	for _, t := range []kernel.Type{kernel.Float32, kernel.Float64, kernel.Int32, kernel.Int64} {
		all = append(all, variant{kernel.Sum, t}, variant{kernel.Min, t}, variant{kernel.Max, t})
	}
	return append(all, variant{kernel.Sum, kernel.BFloat16}, variant{kernel.Sum, kernel.Float16})
}

func timed(run func()) float64 {
	start := time.Now()
	run()
	return time.Since(start).Seconds()
}

func main() {
	const largest, rounds = 128 << 20, 31
	dst, src := slices.Repeat([]byte{0}, largest), slices.Repeat([]byte{0}, largest+2048)[2048:]
	for i := range dst { // untouched pages would all be one
		dst[i], src[i] = 0, 0
	}
	fmt.Printf("%s, %s kernels: time over gcc's, median of %d\n\n| Kernel | 8 bytes | 72 bytes | 8 KiB | 256 KiB | 128 MiB |\n|---|---|---|---|---|---|\n",
		host.CPUName(), kernel.InstructionSet(), rounds)
	for which, v := range variants() {
		fmt.Printf("| %v %v |", v.op, v.t)
		reducer := kernel.New(v.op, v.t, v.t, 1)
		for _, bytes := range []int{8, 72, 8 << 10, 256 << 10, largest} {
			srcs, repeats := [][]byte{dst[:bytes], src[:bytes]}, max(1, (16<<20)/max(bytes, 1<<10))
			var ratios []float64
			for range rounds {
				ours := timed(func() {
					for range repeats {
						reducer.Apply(srcs[:1], srcs)
					}
				})
				ratios = append(ratios, ours/timed(func() { gccLoop(which, dst, src, v.t.Count(bytes), repeats) }))
			}
			fmt.Printf(" %.2f |", stats.Median(ratios))
		}
		fmt.Println()
	}
}
