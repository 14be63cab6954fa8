package topo

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
)

const (
	cpuDir  = "devices/system/cpu"
	nodeDir = "devices/system/node"
)

// A sysfs is the directory where sysfs is mounted or recorded. Which files exist
// varies with the kernel's age and the architecture, so a missing one is no error.
type sysfs string

func (fs sysfs) path(elements ...string) string {
	return filepath.Join(string(fs), filepath.Join(elements...))
}

func (fs sysfs) text(elements ...string) string { return readText(fs.path(elements...)) }

func readText(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() { // in a user's folder, a FIFO would block
		return ""
	}
	data, _ := os.ReadFile(path)
	return strings.Trim(string(data), " \n\x00")
}

// numbered lists the N of a directory's entries named prefixN, in order.
func (fs sysfs) numbered(dir, prefix string) []int {
	entries, _ := os.ReadDir(fs.path(dir))
	var numbers []int
	for _, entry := range entries {
		digits, hasPrefix := strings.CutPrefix(entry.Name(), prefix)
		if n, err := strconv.Atoi(digits); hasPrefix && err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// cpuSet reads the first of some files in dir that names any CPUs.
func (fs sysfs) cpuSet(dir string, names ...string) []int {
	for _, name := range names {
		parse := cpulist.ParseMask
		if strings.HasSuffix(name, "list") {
			parse = cpulist.Parse
		}
		if cpus, _ := parse(fs.text(dir, name)); len(cpus) > 0 {
			return cpus
		}
	}
	return nil
}

func (fs sysfs) cpus() (cpus []CPU, numaNodes []int) {
	numaOf := map[int]int{}
	numaNodes = fs.numbered(nodeDir, "node")
	for _, node := range slices.Backward(numaNodes) { // where nodes overlap, the lowest counts
		for _, cpu := range fs.cpuSet(nodeDir+"/node"+strconv.Itoa(node), "cpulist", "cpumap") {
			numaOf[cpu] = node
		}
	}
	online, _ := cpulist.Parse(fs.text(cpuDir, "online"))
	cores, caches, packages := numbering{}, numbering{}, numbering{}
	for _, id := range fs.numbered(cpuDir, "cpu") {
		dir := cpuDir + "/cpu" + strconv.Itoa(id)
		if online != nil && !contains(online, id) || online == nil && fs.text(dir, "online") == "0" {
			continue
		}
		topology := dir + "/topology"
		threads := fs.cpuSet(topology, "core_cpus_list", "thread_siblings_list", "core_cpus", "thread_siblings")
		cpu := CPU{
			ID: id,
			// AMD's compute units list their two cores as threads, but number them apart.
			Core:    cores.of(threads, fs.text(topology, "core_id")),
			L3:      caches.of(fs.sharingL3(dir+"/cache"), ""),
			Package: packages.of(fs.cpuSet(topology, "package_cpus_list", "core_siblings_list", "package_cpus", "core_siblings"), ""),
		}
		if node, ok := numaOf[id]; ok {
			cpu.NUMA = node
		} else if len(numaNodes) > 0 {
			cpu.NUMA = None
		}
		cpus = append(cpus, cpu)
	}
	if len(numaNodes) == 0 {
		numaNodes = []int{0}
	}
	return cpus, numaNodes
}

func (fs sysfs) sharingL3(cacheDir string) []int {
	for _, index := range slices.Backward(fs.numbered(cacheDir, "index")) {
		dir := cacheDir + "/index" + strconv.Itoa(index)
		if fs.text(dir, "level") == "3" && fs.text(dir, "type") != "Instruction" {
			return fs.cpuSet(dir, "shared_cpu_list", "shared_cpu_map")
		}
	}
	return nil
}

// A numbering gives groups of CPUs their numbers, in order of first appearance.
// The kernel's own IDs will not do: they repeat from one package to the next.
type numbering map[string]int

func (n numbering) of(cpus []int, qualifier string) int {
	if len(cpus) == 0 {
		return None
	}
	key := strconv.Itoa(cpus[0]) + "/" + qualifier
	if _, seen := n[key]; !seen {
		n[key] = len(n)
	}
	return n[key]
}

func (fs sysfs) devices(class string) []Device {
	entries, _ := os.ReadDir(fs.path(class))
	devices := []Device{}
	for _, entry := range entries {
		if !entry.Type().IsRegular() { // class/net also holds the file bonding_masters
			devices = append(devices, Device{entry.Name(), fs.numaOf(fs.path(class, entry.Name()))})
		}
	}
	return devices
}

// numaOf finds a device's NUMA node. A virtio or USB device has it on a parent,
// and a bond or VLAN on the interface below.
func (fs sysfs) numaOf(device string) int {
	root, _ := filepath.EvalSymlinks(string(fs))
	dir, _ := filepath.EvalSymlinks(filepath.Join(device, "device"))
	if dir == "" {
		dir, _ = filepath.EvalSymlinks(device)
	}
	for ; len(dir) > len(root); dir = filepath.Dir(dir) {
		if node, err := strconv.Atoi(readText(filepath.Join(dir, "numa_node"))); err == nil {
			return node
		}
	}
	entries, _ := os.ReadDir(device)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "lower_") {
			return fs.numaOf(filepath.Join(device, entry.Name()))
		}
	}
	return None
}

// recordedCpuset is the CPUs that the recording process could use, or nil if that was not recorded.
func (fs sysfs) recordedCpuset() []int {
	group := fs.text("../proc/self/cpuset")
	if group == "" {
		return nil
	}
	cpus, _ := cpulist.Parse(fs.text("fs/cgroup", group, "cpuset.cpus.effective") + " " +
		fs.text("fs/cgroup/cpuset", group, "cpuset.cpus"))
	return cpus
}
