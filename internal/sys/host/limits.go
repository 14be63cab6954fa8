package host

import (
	"fmt"
	"math"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"
)

// BootID tells this machine from others, whatever they are named.
func BootID() string { return strings.TrimSpace(read("/proc/sys/kernel/random/boot_id")) }

// CPUName is the processor's model, for people.
func CPUName() string {
	info := read("/proc/cpuinfo")
	field := func(name string) string {
		_, rest, _ := strings.Cut(info, "\n"+name+"\t")
		line, _, _ := strings.Cut(rest, "\n")
		return strings.Trim(line, "\t: ")
	}
	if field("model name") == "" {
		return runtime.GOARCH
	}
	return fmt.Sprintf("%s (family %s, model %s)", field("model name"), field("cpu family"), field("model"))
}

func read(path string) string {
	data, _ := os.ReadFile(path) // a missing file sets no limit
	return string(data)
}

// CPUQuota is how many CPUs' worth of time this process's cgroups allow, or 0 for no limit.
func CPUQuota() float64 {
	least := 0.0
	for _, dir := range cgroups("cpu") {
		var quota, period float64
		text := read(dir+"/cpu.max") + read(dir+"/cpu.cfs_quota_us") + read(dir+"/cpu.cfs_period_us")
		if _, err := fmt.Sscan(text, &quota, &period); err == nil && quota > 0 && (least == 0 || quota/period < least) {
			least = quota / period
		}
	}
	return least
}

// headroom is what MemoryAvailable leaves for Go's heap, for sockets, and for the ranks that take memory at the same moment.
const headroom = 24 << 20

// MemoryAvailable is the bytes that this process can still take.
func MemoryAvailable() int64 {
	available, _ := memoryAvailable()
	return available
}

// memoryAvailable also describes the cgroup's limit, if that is what sets the figure.
func memoryAvailable() (available int64, limit string) {
	available = math.MaxInt64
	_, line, _ := strings.Cut(read("/proc/meminfo"), "MemAvailable:")
	var kibibytes int64
	if _, err := fmt.Sscan(line, &kibibytes); err == nil {
		available = kibibytes<<10 - headroom
	}
	for _, dir := range cgroups("memory") {
		for _, names := range [][2]string{{"memory.max", "memory.current"}, {"memory.limit_in_bytes", "memory.usage_in_bytes"}} { // versions 2 and 1
			var most, used int64
			if _, err := fmt.Sscan(read(dir+"/"+names[0]), &most); err != nil || most > math.MaxInt64/2 {
				continue
			}
			_, _ = fmt.Sscan(read(dir+"/"+names[1]), &used) // without it, the limit alone counts
			used += min(headroom, most/10)
			if most-used < available {
				used -= reclaimable(read(dir + "/memory.stat"))
			}
			if most-used < available {
				available, limit = most-used, fmt.Sprintf("the cgroup's memory limit of %d MiB (%s/%s)", most>>20, dir, names[0])
			}
		}
	}
	return max(0, available), limit
}

// reclaimable is the bytes of a cgroup's use that dropping caches would free.
func reclaimable(stat string) int64 {
	use := map[string]int64{}
	for line := range strings.Lines(stat) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		use[name], _ = strconv.ParseInt(value, 10, 64)
	}
	return max(use["active_file"]+use["inactive_file"]+use["slab_reclaimable"], use["total_active_file"]+use["total_inactive_file"]) // versions 2 and 1
}

// cgroups lists the directories of this process's cgroup and its ancestors, in
// version 2's hierarchy and in version 1's for a controller.
func cgroups(controller string) []string {
	var dirs []string
	for line := range strings.Lines(read("/proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !strings.Contains(","+fields[1]+",", ","+controller+",") {
			continue
		}
		mount := path.Join("/sys/fs/cgroup", fields[1])
		for dir := path.Join(mount, fields[2]); strings.HasPrefix(dir, mount); dir = path.Dir(dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
