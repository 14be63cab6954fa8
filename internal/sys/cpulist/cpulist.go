// Package cpulist reads and writes the kernel's two notations for sets of CPUs.
package cpulist

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// maxCPU is far above the 8192 CPUs that Linux can be built for.
const maxCPU = 1 << 16

// Parse reads a list such as "0-3,8". The result is sorted.
func Parse(text string) ([]int, error) {
	var cpus []int
	for item := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if firstErr != nil || lastErr != nil || last < first || last >= maxCPU || len(cpus) >= maxCPU {
			return nil, fmt.Errorf("%.64q is not a list of CPUs such as 0-3,8", text)
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	slices.Sort(cpus)
	return slices.Compact(cpus), nil
}

// ParseMask reads a bit mask such as "00000001,0000000f", whose last word is CPUs 0 to 31.
func ParseMask(text string) ([]int, error) {
	var cpus []int
	words := strings.Split(text, ",")
	slices.Reverse(words)
	for i, word := range words {
		bits, err := strconv.ParseUint(word, 16, 32)
		if err != nil {
			return nil, fmt.Errorf("%.64q is not a mask of CPUs", text)
		}
		for bit := range 32 {
			if bits>>bit&1 != 0 {
				cpus = append(cpus, 32*i+bit)
			}
		}
	}
	return cpus, nil
}

// Format writes sorted numbers as Parse reads them.
func Format(sorted []int) string {
	var items []string
	for len(sorted) > 0 {
		run := 1
		for run < len(sorted) && sorted[run] == sorted[0]+run {
			run++
		}
		item := strconv.Itoa(sorted[0])
		if run > 1 {
			item += "-" + strconv.Itoa(sorted[run-1])
		}
		items, sorted = append(items, item), sorted[run:]
	}
	return strings.Join(items, ",")
}
