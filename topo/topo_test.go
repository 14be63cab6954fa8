package topo_test

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/topo"
)

// lowestSharers gives, for each CPU, the lowest that shares its core, L3, NUMA node and package.
func lowestSharers(m *topo.Machine) (table string) {
	lowest := map[[2]int]int{}
	for _, cpu := range m.CPUs {
		table += fmt.Sprint(cpu.ID)
		for level, group := range []int{cpu.Core, cpu.L3, cpu.NUMA, cpu.Package} {
			if _, seen := lowest[[2]int{level, group}]; group == topo.None {
				lowest[[2]int{level, group}] = topo.None
			} else if !seen {
				lowest[[2]int{level, group}] = cpu.ID
			}
			table += fmt.Sprint("\t", lowest[[2]int{level, group}])
		}
		table += "\n"
	}
	return table
}

func TestRecordedMachinesAgreeWithHwloc(t *testing.T) {
	for _, archive := range testkit.RecordedMachines(t) {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			t.Parallel()
			m, err := topo.Read(testkit.Unpack(t, archive))
			hwloc, readErr := os.ReadFile(strings.TrimSuffix(archive, ".tar.bz2") + ".tsv")
			if err != nil || readErr != nil {
				t.Fatal(err, readErr)
			}
			if _, want, _ := strings.Cut(string(hwloc), "\n"); lowestSharers(m) != want {
				t.Errorf("got\n%s\nwant\n%s", lowestSharers(m), want)
			}
		})
	}
}

func writeTree(t *testing.T, files map[string]string) string {
	root := t.TempDir()
	for name, text := range files {
		testkit.WriteFile(t, filepath.Join(root, strings.NewReplacer("CPU", "sys/devices/system/cpu", "NODE", "sys/devices/system/node").Replace(name)), text+"\n")
	}
	return root
}

func TestAnOddMachine(t *testing.T) {
	root := writeTree(t, map[string]string{
		"CPU/online": "0,4,10", "CPU/cpu1/online": "0", "CPU/cpufreq/policy0": "",
		"CPU/cpu0/topology/core_cpus_list": "0,4", "CPU/cpu0/topology/package_cpus_list": "0,4",
		"CPU/cpu4/topology/core_cpus_list": "0,4", "CPU/cpu4/topology/package_cpus_list": "0,4",
		"CPU/cpu10/topology/thread_siblings": "00000000,00000400", "CPU/cpu10/topology/core_siblings": "400",
		"CPU/cpu0/cache/index2/level": "2", "CPU/cpu0/cache/index2/shared_cpu_list": "0,4",
		"CPU/cpu10/cache/index3/level": "3", "CPU/cpu10/cache/index3/shared_cpu_list": "10",
		"NODE/node0/cpulist": "0-1,4", "NODE/node8/cpulist": "10", "NODE/node250/cpulist": "",
		"proc/self/cpuset": "/job", "sys/fs/cgroup/job/cpuset.cpus.effective": "4-10",
		"sys/class/net/lo/type": "772", "sys/class/net/eth0/device/numa_node": "8", "sys/class/net/bonding_masters": "",
		"sys/class/infiniband/mlx5_0/device/numa_node": "-1",
	})
	m, err := topo.Read(root)
	if err != nil {
		t.Fatal(err)
	}
	got := []any{m.CPUs, m.Allowed, m.NUMANodes, m.NICs, m.RDMA}
	want := []any{
		[]topo.CPU{{ID: 0, L3: -1}, {ID: 4, L3: -1}, {ID: 10, Core: 1, L3: 0, NUMA: 8, Package: 1}},
		[]int{4, 10}, []int{0, 8, 250}, []topo.Device{{Name: "eth0", NUMA: 8}}, []topo.Device{{Name: "mlx5_0", NUMA: -1}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestAFolderThatIsNoMachine(t *testing.T) {
	_, err := topo.Read(t.TempDir())
	testkit.Contains(t, fmt.Sprint(err), "no CPUs in", "give a directory that holds sys/")
}

func ExampleRead() {
	machine, err := topo.Read("/")
	fmt.Println(len(machine.Allowed) > 0, err)
	// Output: true <nil>
}
