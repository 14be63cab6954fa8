package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
	"github.com/hiercoll/hiercoll/topo"
	"github.com/hiercoll/hiercoll/topo/nvidia"
)

// A deviceFlag says whether the buffers lie on GPUs.
type deviceFlag bool

const deviceUsage = "where the buffers lie: cpu or cuda"

func (d *deviceFlag) Type() string { return "string" }

func (d *deviceFlag) String() string {
	if *d {
		return "cuda"
	}
	return "cpu"
}

func (d *deviceFlag) Set(text string) error {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "cpu", "host":
		*d = false
	case "cuda", "gpu":
		*d = true
	default:
		return errors.New("use cpu or cuda, and choose among GPUs with CUDA_VISIBLE_DEVICES")
	}
	return nil
}

func (d *deviceFlag) predict(layout string, what hier.Call, opts ...hier.Option) (*hier.Explanation, error) {
	if *d {
		return gpuipc.Predict(layout, what, opts...)
	}
	return hier.Predict(layout, what, opts...)
}

type machineWithGPUs struct {
	*topo.Machine
	GPUs   []nvidia.GPU `json:"gpus"`
	Driver string       `json:"gpu_driver,omitempty"`
	NoGPUs string       `json:"no_gpus,omitempty"` // why they cannot be read
}

// withGPUs adds this machine's GPUs, unless root is a recording of another machine's sysfs.
func withGPUs(machine *topo.Machine, root string) machineWithGPUs {
	m := machineWithGPUs{Machine: machine, GPUs: []nvidia.GPU{}}
	root = filepath.Clean(root)
	if root != "/" && root != "/sys" {
		return m
	}
	if system, err := nvidia.Read(); err != nil {
		m.NoGPUs = err.Error()
	} else {
		m.GPUs, m.Driver = system.GPUs, system.Driver
		if len(m.GPUs) == 0 {
			m.NoGPUs = "driver " + system.Driver + " shows none"
		}
	}
	return m
}

func (m machineWithGPUs) gpuLines() string {
	if m.NoGPUs != "" {
		return "  no GPUs: " + printable(m.NoGPUs) + "\n"
	}
	var text strings.Builder
	for _, gpu := range m.GPUs {
		fmt.Fprintf(&text, "  GPU %d: %s, %d MiB, at %s%s\n", gpu.Index, printable(gpu.Name), gpu.MemoryBytes>>20, gpu.PCI, onNode(gpu.NUMA))
		var ways []string
		reached := map[string][]int{}
		for _, path := range gpu.Paths {
			way := path.String()
			if reached[way] == nil {
				ways = append(ways, way)
			}
			reached[way] = append(reached[way], path.To)
		}
		for _, way := range ways {
			fmt.Fprintf(&text, "    to GPU %s: %s\n", cpulist.Format(reached[way]), way)
		}
	}
	return text.String()
}
