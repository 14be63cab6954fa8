package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

// A Candidate is a GPU as one rank sees it. Ranks may number a GPU differently, but agree on its UUID.
type Candidate struct {
	UUID    string
	Ordinal int
	Near    bool // it is on the NUMA node that the rank is bound to
}

// Candidates lists the GPUs that this rank could use.
func Candidates() (own []Candidate, err error) {
	_, visible, err := visibleDevices()
	if err != nil {
		return nil, err
	}
	numa := topo.None
	if machine, err := topo.Read("/"); err == nil {
		numa = host.PlaceOf(machine, machine.Allowed, "").NUMA
	}
	for ordinal, d := range visible {
		if usable(d) {
			own = append(own, Candidate{d.UUID, ordinal, numa != topo.None && numa == numaOf(d.PCI)})
		}
	}
	if len(own) == 0 {
		err = fmt.Errorf("no visible GPU has compute capability %d.0 or later%s", gpukernel.MinCapability, visibility())
	}
	return own, err
}

// numaOf asks sysfs and not NVML, whose binding would stop a program linked with `-z now` from starting.
func numaOf(pci string) int {
	text, readErr := os.ReadFile(filepath.Join("/sys/bus/pci/devices", pci, "numa_node"))
	numa, parseErr := strconv.Atoi(strings.TrimSpace(string(text)))
	if errors.Join(readErr, parseErr) != nil {
		return topo.None
	}
	return numa
}

// Assign gives each of a node's ranks the ordinal of one of its candidates.
func Assign(ranks [][]Candidate) []int {
	ordinals, load := slices.Repeat([]int{-1}, len(ranks)), map[string]int{}
	// A GPU takes one more rank in each round. Ranks that have no choice go
	// first, and then those near it.
	for round := 0; slices.Contains(ordinals, -1); round++ {
		for pass := range 3 {
			for rank, choices := range ranks {
				i := slices.IndexFunc(choices, func(gpu Candidate) bool {
					return load[gpu.UUID] <= round && cmp.Or(len(choices) == 1, pass == 1 && gpu.Near, pass == 2)
				})
				if ordinals[rank] < 0 && i >= 0 {
					ordinals[rank] = choices[i].Ordinal
					load[choices[i].UUID]++
				}
			}
		}
	}
	return ordinals
}
