package doctor

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/topo"
	"github.com/hiercoll/hiercoll/topo/nvidia"
)

const gpuCheck = "GPUs"

// checkGPUs never fails, since a job may have no use for them.
func checkGPUs(settings *config.Config) Finding {
	system, nvmlErr := nvidia.Read()
	driver, err := cuda.Load()
	var visible []cuda.Device
	if err == nil {
		visible, err = driver.Devices()
	}
	switch {
	case err != nil && (errors.Is(nvmlErr, nvidia.ErrNoDriver) || !cuda.Supported):
		return Finding{gpuCheck, OK, nvmlErr.Error() + "; collectives on host memory need none", ""}
	case err != nil:
		return Finding{gpuCheck, Warn, err.Error(), "do that, if the job is to use GPUs"}
	case nvmlErr != nil:
		system = new(nvidia.System) // the paths are then unknown
	}
	f := checkVisibleGPUs(visible, system, settings)
	f.Text = "CUDA " + cuda.VersionName(driver.Version()) + ": " + f.Text
	if f.Verdict != OK {
		return f
	}
	// The driver keeps interprocess events there.
	file, err := os.CreateTemp("/dev/shm", "hiercoll-doctor")
	if err != nil {
		return Finding{gpuCheck, Warn, f.Text + "; CUDA IPC may not work: " + err.Error(), "give the ranks of a node one writable /dev/shm"}
	}
	file.Close()
	os.Remove(file.Name())
	return f
}

func checkVisibleGPUs(visible []cuda.Device, system *nvidia.System, settings *config.Config) Finding {
	byUUID, ordinalOf := map[string]nvidia.GPU{}, map[int]int{}
	for _, gpu := range system.GPUs {
		byUUID[gpu.UUID] = gpu
	}
	f := Finding{Check: gpuCheck, Verdict: OK}
	var parts []string
	for ordinal, d := range visible {
		text := fmt.Sprintf("GPU %d is %s", ordinal, d.Name)
		if gpu, known := byUUID[d.UUID]; known {
			ordinalOf[gpu.Index] = ordinal
			if gpu.NUMA != topo.None {
				text += fmt.Sprintf(" on NUMA node %d", gpu.NUMA)
			}
		}
		if d.Major < gpukernel.MinCapability {
			text += fmt.Sprintf(", whose compute capability is under %d.0", gpukernel.MinCapability)
			f.Verdict, f.Fix = Warn, "hide it with CUDA_VISIBLE_DEVICES"
		}
		parts = append(parts, text)
	}
	var ways []string
	pairs := map[string][]string{}
	for ordinal, d := range visible {
		for _, path := range byUUID[d.UUID].Paths {
			if other, isVisible := ordinalOf[path.To]; isVisible && other > ordinal {
				way := path.String()
				if pairs[way] == nil {
					ways = append(ways, way)
				}
				pairs[way] = append(pairs[way], fmt.Sprint(ordinal, "-", other))
				if !path.PeerAccess {
					f.Verdict, f.Fix = Warn, "such a node stages through the host: keep a job to GPUs with peer access, or give each such group its own "+config.Node
				}
			}
		}
	}
	for _, way := range ways {
		parts = append(parts, fmt.Sprintf("%d pair(s), such as %s, have %s", len(pairs[way]), pairs[way][0], way))
	}
	if !settings.GPUIPC {
		parts = append(parts, config.GPUIPC+" is off, so GPU memory is staged through the host")
		f.Verdict, f.Fix = Warn, "unset it"
	}
	f.Text = strings.Join(parts, "; ")
	return f
}
