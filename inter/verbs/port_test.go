package verbs

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/ibv"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/topo"
)

// record writes a machine's sysfs, from lines of "device NUMA state link rate", each followed by GIDs as "address/version/interface".
func record(t *testing.T, lines ...string) (dir string, ports []topo.Port) {
	root := t.TempDir()
	dir = filepath.Join(root, "class/infiniband")
	write := func(path, text string) { testkit.WriteFile(t, path, text+"\n") }
	write(root+"/devices/system/cpu/cpu0/online", "1")
	for _, line := range lines {
		f := strings.Fields(line)
		port := filepath.Join(dir, f[0], "ports/1")
		write(filepath.Join(dir, f[0], "device/numa_node"), f[1])
		write(port+"/state", "4: "+f[2])
		write(port+"/link_layer", f[3])
		write(port+"/rate", f[4]+" Gb/sec (4X EDR)")
		for i, gid := range f[5:] {
			parts := strings.Split(gid, "/")
			write(fmt.Sprint(port, "/gids/", i), netip.AddrFrom16(netip.MustParseAddr(parts[0]).As16()).StringExpanded())
			if len(parts) > 1 {
				write(fmt.Sprint(port, "/gid_attrs/types/", i), map[string]string{"1": "IB/RoCE v1", "2": "RoCE v2"}[parts[1]])
				write(fmt.Sprint(port, "/gid_attrs/ndevs/", i), parts[2])
			}
		}
	}
	machine, err := topo.Read(root)
	if err != nil {
		t.Fatal(err)
	}
	return dir, machine.Ports
}

func findIn(dir string, settings config.Values, own ...netip.Addr) finder {
	return finder{os.DirFS(dir), &settings, func(string) bool { return true }, own}
}

// alike lists devices of one kind, with their NUMA nodes.
func alike(rest string, numaByDevice ...string) (lines []string) {
	for _, device := range numaByDevice {
		lines = append(lines, "mlx5_"+strings.Replace(device, "@", " ", 1)+" ACTIVE "+rest)
	}
	return lines
}

// The machines follow their makers' descriptions. None was recorded from hardware.
func TestKindsOfPortOnLargeMachines(t *testing.T) {
	dgx := slices.Concat(alike("InfiniBand 200", "0@3", "1@3", "2@1", "3@1", "6@7", "7@7", "8@5", "9@5"), alike("Ethernet 100 192.0.2.1/2/eth0", "4@0", "10@4"))
	hgx := slices.Concat(alike("InfiniBand 100", "2@0", "3@0", "4@0", "5@0"), alike("Ethernet 400 198.51.100.1/2/rail", "0@0", "1@0", "6@1", "7@1"),
		alike("Ethernet 25 192.0.2.1/2/eth0", "8@0"))
	sockets := alike("InfiniBand 200", "0@0", "1@1")
	for name, c := range map[string]struct {
		machine  []string
		settings config.Values
		unlisted string
		want     string
	}{
		"DGX A100":               {machine: dgx, want: "[[0 1 2 3 6 7 8 9] [10 4]]"},
		"HGX B200":               {machine: hgx, want: "[[0 1 6 7] [2 3 4 5] [8]]"},
		"by interface":           {machine: hgx, settings: config.Values{Iface: "eth0"}, want: "[[8] [0 1 6 7] [2 3 4 5]]"},
		"TCP on a slow RoCE NIC": {machine: hgx, settings: config.Values{Iface: "eth0", RDMAPorts: "Auto"}, want: "[[0 1 6 7] [2 3 4 5] [8]]"},
		"named apart":            {machine: hgx, settings: config.Values{Iface: "mlx5_8", RDMAPorts: "MLX5_6, mlx5_2:1"}, want: "[[6 2]]"},
		"named but missing":      {machine: sockets, settings: config.Values{RDMAPorts: "mlx5_9"}, want: "choose from [mlx5_0:1 mlx5_1:1]"},
		"two sockets":            {machine: sockets, want: "[[0 1]]"},
		"a container":            {machine: sockets, unlisted: "mlx5_0", want: "[[1]]"},
		"a container with none":  {machine: sockets[:1], unlisted: "mlx5_0", want: "let this process use /dev/infiniband"},
	} {
		dir, all := record(t, c.machine...)
		f := findIn(dir, c.settings)
		f.isListed = func(device string) bool { return device != c.unlisted }
		kinds, err := f.kinds(all)
		if got := regexp.MustCompile(`mlx5_(\d+):1 \(.*?\)`).ReplaceAllString(fmt.Sprint(kinds), "$1"); got != c.want && (err == nil || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}

func TestTheFirstFullPartitionIsTaken(t *testing.T) {
	for table, want := range map[string]uint16{"0xffff 0x8001": 0, "0x7fff 0x0000 0x8000 0x8a01 0x8a02": 3, "0x7fff": 0, "": 0} {
		keys := append(strings.Fields(table), "")
		if got, _ := fullPartition(func(index int) string { return keys[index] }); got != want {
			t.Errorf("%q: got %d", table, got)
		}
	}
}

func TestChoosingPorts(t *testing.T) {
	const (
		roce = "mlx5_0 0 ACTIVE Ethernet 100 fe80::1/1/eth1 fe80::1/2/eth1 :: 2001:db8::1/2/eth1 192.0.2.1/1/eth1 192.0.2.1/2/eth1 198.51.100.1/2/eth1.7"
		slow = "mlx5_1 0 ACTIVE Ethernet 25 203.0.113.1/2/eth0"
		bare = "mlx5_2 0 ACTIVE Ethernet 200 fe80::2/2/eth2"
		ib   = "mlx5_3 1 ACTIVE InfiniBand 56 fe80::3"
		down = "mlx5_4 1 DOWN InfiniBand 400 fe80::4"
	)
	for _, c := range []struct {
		name, choice, own string
		machine           []string
		want              string
	}{
		{"RoCE v2 and IPv4", "", "", []string{roce}, "[mlx5_0:1 (RoCE v2, GID 5, 192.0.2.1)]"},
		{"a container's own address", "", "198.51.100.1", []string{roce}, "[mlx5_0:1 (RoCE v2, GID 6, 198.51.100.1)]"},
		{"by interface", "ETH1.7", "", []string{roce, ib}, "[mlx5_0:1 (RoCE v2, GID 6, 198.51.100.1)]"},
		{"by subnet", "2001:db8::/32", "", []string{roce}, "[mlx5_0:1 (RoCE v2, GID 3, 2001:db8::1)]"},
		{"an interface without RDMA", "eno1", "", []string{roce}, "[mlx5_0:1 (RoCE v2, GID 5, 192.0.2.1)]"},
		{"the fastest with an address", "", "", []string{roce, slow, bare}, "[mlx5_0:1 (RoCE v2, GID 5, 192.0.2.1)]"},
		{"link-local if that is all", "", "", []string{bare}, "[mlx5_2:1 (RoCE v2, GID 0, fe80::2)]"},
		{"InfiniBand first", "", "", []string{roce, ib, down}, "[[mlx5_3:1 (InfiniBand)]"},
		{"by name", "MLX5_1:1, mlx5_3", "", []string{roce, slow, ib}, "[mlx5_1:1 (RoCE v2, GID 0, 203.0.113.1) mlx5_3:1 (InfiniBand)]"},
		{"named but down", "mlx5_4:1", "", []string{ib, down}, "mlx5_4:1 is down"},
		{"iWARP", "", "", []string{"cxgb4_0 0 ACTIVE Ethernet 40 fe80::5/1/eth3"}, "cxgb4_0:1 has no RoCE v2 address"},
		{"EFA", "", "", []string{"efa_0 0 ACTIVE Unknown 100 fe80::6"}, "efa_0:1 is neither InfiniBand nor RoCE"},
		{"nothing", "", "", nil, "no RDMA device"},
	} {
		dir, all := record(t, c.machine...)
		own, _ := netip.ParseAddr(c.own)
		kinds, err := findIn(dir, config.Values{Iface: c.choice}, own).kinds(all)
		if got := fmt.Sprint(kinds[:min(1, len(kinds))], err); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func TestNamesThatAreNoPort(t *testing.T) {
	ports := []topo.Port{{Device: "mlx5_0", Number: 1}}
	for _, choice := range []string{"", "mlx5", "mlx5_0:2", "mlx5_0,mlx5_9", "mlx5_0:"} {
		if named := host.NamedPorts(ports, choice); named != nil {
			t.Errorf("%q names %v", choice, named)
		}
	}
}

func TestLeadersSpreadOverTheNearestPorts(t *testing.T) {
	dir, all := record(t, "a 0 ACTIVE InfiniBand 200", "b 0 ACTIVE InfiniBand 200", "c 1 ACTIVE InfiniBand 200")
	kinds, err := findIn(dir, config.Values{}).kinds(all)
	if err != nil {
		t.Fatal(err)
	}
	for numa, want := range map[int]string{0: "abab", 1: "cccc", 2: "abca", topo.None: "abca"} {
		got := ""
		for turn := range 4 {
			got += Nearest(kinds[0], numa, turn).Device
		}
		if got != want {
			t.Errorf("leaders on NUMA node %d take %s, not %s", numa, got, want)
		}
	}
}

func TestRoutes(t *testing.T) {
	end := func(gid string, isRoCE bool, info ibv.PortInfo) endpoint {
		return endpoint{PortInfo: info, gid: netip.MustParseAddr(gid).As16(), isRoCE: isRoCE, number: 5, psn: uint32(info.MTU)}
	}
	ib, roce := end("fe80::1", false, ibv.PortInfo{LID: 1, MTU: 5}), end("192.0.2.1", true, ibv.PortInfo{MTU: 5})
	for name, c := range map[string]struct {
		own, peer     endpoint
		global, fails bool
	}{
		"InfiniBand by LID":  {own: ib, peer: end("fe80::2", false, ibv.PortInfo{LID: 2, MTU: 3})},
		"a virtual function": {own: ib, peer: end("fe80::2", false, ibv.PortInfo{LID: 2, MTU: 3, NeedsGID: true}), global: true},
		"another subnet":     {own: ib, peer: end("fec0::2", false, ibv.PortInfo{LID: 2, MTU: 3}), global: true},
		"RoCE":               {own: roce, peer: end("192.0.2.2", true, ibv.PortInfo{MTU: 3}), global: true},
		"IPv4 to IPv6":       {own: roce, peer: end("2001:db8::2", true, ibv.PortInfo{MTU: 3}), fails: true},
		"InfiniBand to RoCE": {own: ib, peer: roce, fails: true},
	} {
		got, err := c.own.routeTo(c.peer, 7)
		want := ibv.Route{Number: 5, SendPSN: 5, RecvPSN: 3, MTU: 3, LID: c.peer.LID, Global: c.global, GIDIndex: 7, GID: c.peer.gid}
		if (err != nil) != c.fails || err == nil && got != want {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}
