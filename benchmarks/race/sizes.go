package main

import (
	"math"
	"math/rand/v2"
)

// Calls other than Allreduce are raced over this range of bytes.
const shortestOther, longestOther = 64, 4 * mib

// How many sizes a run draws, unless -count says. On a link with delay even the small ones take long.
const usualCount, delayedCount = 16, 6

// drawSizes returns up to count sizes from shortest to longest, in ascending order and multiples of unit. They
// are log-uniform, with one from each of count equal parts of the range, so that no part goes untried.
func drawSizes(seed uint64, count, shortest, longest, unit int) (sizes []int) {
	random := rand.New(rand.NewPCG(seed, 0))
	for part := range count {
		position := (float64(part) + random.Float64()) / float64(count)
		size := max(1, int(float64(shortest)*math.Pow(float64(longest)/float64(shortest), position))/unit) * unit
		if part == 0 || size > sizes[len(sizes)-1] {
			sizes = append(sizes, size)
		}
	}
	return sizes
}
