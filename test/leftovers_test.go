package test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// leftovers says which of the library's descriptors and mappings this process still has.
func leftovers() error {
	var left []string
	entries, _ := os.ReadDir("/proc/self/fd")
	runtimeEvent := true
	for _, entry := range entries {
		target, _ := os.Readlink("/proc/self/fd/" + entry.Name())
		switch {
		case strings.Contains(target, "eventfd") && runtimeEvent:
			runtimeEvent = false
		case strings.Contains(target, "eventfd"), strings.Contains(target, "socket"), strings.Contains(target, "memfd"), strings.Contains(target, "pidfd"):
			left = append(left, target)
		}
	}
	if maps, _ := os.ReadFile("/proc/self/maps"); strings.Contains(string(maps), "memfd:hiercoll") {
		left = append(left, "a mapping")
	}
	if len(left) > 0 {
		return fmt.Errorf("LEFT OVER: %v", left)
	}
	return nil
}

// kibibytes reads a figure from one of the files in /proc/self.
func kibibytes(file, field string) int {
	text, _ := os.ReadFile("/proc/self/" + file)
	_, rest, _ := strings.Cut(string(text), "\n"+field+":")
	n, _ := strconv.Atoi(strings.Fields(rest)[0])
	return n
}
