package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/ibv"
	"github.com/hiercoll/hiercoll/topo"
)

// A Port is a port that can be used, with the address to use on it.
type Port struct {
	topo.Port
	gidIndex  int
	gid       [16]byte
	chosen    bool // HIER_IFACE selects this address
	class     ibv.Class
	partition uint16 // the key at class.PartitionIndex
}

func (p Port) isRoCE() bool { return p.Link == "Ethernet" }

// GID is the port's address, and its index in the port's table. The address is the zero Addr on InfiniBand.
func (p Port) GID() (address netip.Addr, index int) {
	if p.isRoCE() {
		address = netip.AddrFrom16(p.gid).Unmap()
	}
	return address, p.gidIndex
}

func (p Port) String() string {
	if address, index := p.GID(); p.isRoCE() {
		return fmt.Sprintf("%v (RoCE v2, GID %d, %v)", p.Port, index, address)
	}
	return fmt.Sprintf("%v (InfiniBand)", p.Port)
}

// FindKinds returns this machine's ports by kind, in the order in which to try them, or says what is missing.
func FindKinds(settings *config.Values) ([][]Port, error) {
	if err := ibv.Load(); err != nil {
		return nil, err
	}
	machine, err := topo.Read("/")
	if err != nil {
		return nil, err
	}
	addresses, _ := net.InterfaceAddrs() // they only break ties
	f := finder{sysfs: os.DirFS("/sys/class/infiniband"), settings: settings, isListed: ibv.Lists}
	for _, address := range addresses {
		prefix, _ := netip.ParsePrefix(address.String())
		f.own = append(f.own, prefix.Addr())
	}
	return f.kinds(machine.Ports)
}

// Nearest returns the port for a leader on a NUMA node. Successive turns spread over those equally near.
func Nearest(ports []Port, numa, turn int) Port {
	near := preferring(ports, func(p Port) bool { return p.NUMA == numa && numa != topo.None })
	return near[turn%len(near)]
}

// preferring returns the ports that are good, or all if none is.
func preferring(ports []Port, good func(Port) bool) []Port {
	if kept := slices.DeleteFunc(slices.Clone(ports), func(p Port) bool { return !good(p) }); len(kept) > 0 {
		return kept
	}
	return ports
}

// maxKinds bounds the trials of one communicator, each of which may wait for seconds.
const maxKinds = 3

// A finder chooses among a machine's ports. It knows the machine only through its fields.
type finder struct {
	sysfs    fs.FS // class/infiniband
	settings *config.Values
	isListed func(device string) bool
	own      []netip.Addr // of this network namespace
}

// kinds keeps unlike ports apart, so that no lane lands on a slow management network. Ports that are named are one kind.
func (f finder) kinds(all []topo.Port) (kinds [][]Port, err error) {
	if len(all) == 0 {
		return nil, errors.New("this machine has no RDMA device; load its driver, or use TCP")
	}
	if strings.EqualFold(f.settings.RDMAPorts, "auto") { // HIER_IFACE is for TCP alone
		f.settings = &config.Values{ServiceLevel: f.settings.ServiceLevel, TrafficClass: f.settings.TrafficClass}
	}
	named := host.NamedPorts(all, cmp.Or(f.settings.RDMAPorts, f.settings.Iface))
	if named != nil {
		all = named
	} else if f.settings.RDMAPorts != "" {
		return nil, fmt.Errorf("%s=%.64q names a port that this machine lacks; choose from %v", config.RDMAPorts, f.settings.RDMAPorts, all)
	}
	var ports []Port
	var faults []string
	for _, candidate := range all {
		if port, fault := f.address(candidate); fault == "" {
			ports = append(ports, port)
		} else {
			faults = append(faults, candidate.String()+" "+fault)
		}
	}
	if len(ports) == 0 {
		return nil, fmt.Errorf("no RDMA port can be used: %s", strings.Join(faults, "; "))
	}
	if named != nil {
		return [][]Port{ports}, nil
	}
	slices.SortStableFunc(ports, byMerit)
	for i, port := range ports {
		if i == 0 || byMerit(ports[i-1], port) != 0 {
			kinds = append(kinds, nil)
		}
		kinds[len(kinds)-1] = append(kinds[len(kinds)-1], port)
	}
	return kinds[:min(len(kinds), maxKinds)], nil
}

// infiniBandBonus is how many times faster RoCE must be to come first. InfiniBand is seldom there for another use,
// but some boards show their NVSwitches' management functions as InfiniBand, at a quarter of their RoCE ports' rate.
const infiniBandBonus = 3

func byMerit(a, b Port) int {
	merit := func(p Port) []float64 {
		ip, _ := p.GID()
		if !p.isRoCE() {
			p.Gbps *= infiniBandBonus
		}
		return []float64{float64(priority(p.chosen, !p.isRoCE() || ip.IsGlobalUnicast())), p.Gbps, float64(priority(!p.isRoCE(), ip.Is4()))}
	}
	return slices.Compare(merit(b), merit(a))
}

// address finds a port's GID and partition, or else what is wrong with the port.
func (f finder) address(candidate topo.Port) (port Port, fault string) {
	dir, choice := path.Join(candidate.Device, "ports", strconv.Itoa(candidate.Number)), f.settings.Iface
	read := func(table string, index int) string {
		text, _ := fs.ReadFile(f.sysfs, path.Join(dir, table, strconv.Itoa(index))) // an empty entry cannot be read
		return strings.TrimSpace(string(text))
	}
	port = Port{Port: candidate, class: ibv.Class{ServiceLevel: uint8(f.settings.ServiceLevel), TrafficClass: uint8(f.settings.TrafficClass)}}
	switch {
	case !port.IsActive():
		return port, fmt.Sprintf("is %s (check its cable, and on InfiniBand the subnet manager)", port.State)
	case !f.isListed(port.Device):
		return port, "is not offered by libibverbs (install its provider, on Debian ibverbs-providers, and let this process use /dev/infiniband)"
	case port.Link == "InfiniBand":
		gid, _ := netip.ParseAddr(read("gids", 0))
		port.gid = gid.As16()
		port.class.PartitionIndex, port.partition = fullPartition(func(index int) string { return read("pkeys", index) })
		return port, ""
	case !port.isRoCE():
		return port, "is neither InfiniBand nor RoCE"
	}
	// Each of an interface's addresses is in the table once for each version of RoCE.
	entries, _ := fs.ReadDir(f.sysfs, path.Join(dir, "gids"))
	subnet, _ := netip.ParsePrefix(choice)
	best := -1
	for index := range min(len(entries), 256) { // a route has one byte for the index
		gid, err := netip.ParseAddr(read("gids", index))
		if err != nil || gid.IsUnspecified() || read("gid_attrs/types", index) != "RoCE v2" {
			continue
		}
		ip := gid.Unmap()
		chosen := choice != "" && (strings.EqualFold(read("gid_attrs/ndevs", index), choice) || ip.String() == choice || subnet.Contains(ip))
		if score := priority(chosen, ip.IsGlobalUnicast(), slices.Contains(f.own, ip), ip.Is4()); score > best {
			best, port.gidIndex, port.gid, port.chosen = score, index, gid.As16(), chosen
		}
	}
	if best < 0 {
		return port, "has no RoCE v2 address (give its interface an IP address; iWARP and RoCE v1 are not supported)"
	}
	return port, ""
}

// fullPartition returns the index and key of the first partition of which the port is a full member, or else zeros. Two limited members cannot talk.
func fullPartition(key func(index int) string) (uint16, uint16) {
	const fullMember = 0x8000 // with no other bit, it is an empty entry
	for index := 0; ; index++ {
		if value, err := strconv.ParseUint(key(index), 0, 16); err != nil {
			return 0, 0
		} else if value > fullMember {
			return uint16(index), uint16(value)
		}
	}
}

// priority turns criteria into a score, in which each counts for more than all later ones together.
func priority(criteria ...bool) (score int) {
	for _, met := range criteria {
		score *= 2
		if met {
			score++
		}
	}
	return score
}
