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

// MemoryAvailable is an upper bound on the bytes that this process can still get.
func MemoryAvailable() int64 {
	least := int64(math.MaxInt64)
	_, line, _ := strings.Cut(read("/proc/meminfo"), "MemAvailable:")
	var amount int64
	if _, err := fmt.Sscan(line, &amount); err == nil {
		least = amount << 10
	}
	for _, dir := range cgroups("memory") {
		if _, err := fmt.Sscan(read(dir+"/memory.max")+read(dir+"/memory.limit_in_bytes"), &amount); err == nil {
			least = min(least, amount-unreclaimable(read(dir+"/memory.stat")))
		}
	}
	return least
}

// unreclaimable is the bytes of a cgroup's use that dropping caches would not free.
func unreclaimable(stat string) int64 {
	use := map[string]int64{}
	for line := range strings.Lines(stat) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		use[name], _ = strconv.ParseInt(value, 10, 64)
	}
	return max(use["anon"]+use["shmem"], use["total_rss"]+use["total_shmem"]) // versions 2 and 1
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
