package gpucomm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

// A candidate is a GPU as one rank sees it. Ranks may number a GPU differently, but agree on its UUID.
type candidate struct {
	UUID    string
	Ordinal int
	Near    bool // it is on the NUMA node that the rank is bound to
}

// PickDevice spreads each node's ranks over its GPUs, and returns this rank's ordinal.
func PickDevice(ctx context.Context, c *comm.Comm) (int, error) {
	// A rank with no GPU breaks this communicator, and not the caller's.
	world, err := c.Dup(ctx, &config.Options{})
	if err != nil {
		return 0, callError("PickDevice", err)
	}
	defer world.Close()
	var all [][]candidate
	err = world.Do(ctx, call.PickDevice, func() error {
		own, err := candidates()
		if err == nil {
			all, err = step.AllgatherJSON(world.Steps(), own)
		}
		return err
	})
	if err != nil {
		return 0, callError("PickDevice", err)
	}
	var local [][]candidate
	for _, rank := range world.Path().NodeRanks {
		local = append(local, all[rank])
	}
	return assign(local)[c.Path().LocalRank], nil
}

func candidates() (own []candidate, err error) {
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
			own = append(own, candidate{d.UUID, ordinal, numa != topo.None && numa == numaOf(d.PCI)})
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

// assign gives each of a node's ranks the ordinal of one of its candidates.
func assign(ranks [][]candidate) []int {
	ordinals, load := slices.Repeat([]int{-1}, len(ranks)), map[string]int{}
	// A GPU takes one more rank in each round. Ranks that have no choice go
	// first, and then those near it.
	for round := 0; slices.Contains(ordinals, -1); round++ {
		for pass := range 3 {
			for rank, choices := range ranks {
				i := slices.IndexFunc(choices, func(gpu candidate) bool {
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
