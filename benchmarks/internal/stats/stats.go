// Package stats summarizes the benchmarks' figures.
package stats

import (
	"cmp"
	"slices"
)

// Median returns the middle value, or of two such the greater. There must be one.
func Median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }
