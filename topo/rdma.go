package topo

import (
	"strconv"
	"strings"
)

const rdmaDir = "class/infiniband"

// A Port is one port of an RDMA device.
type Port struct {
	Device string `json:"device"`
	Number int    `json:"number"`
	NUMA   int    `json:"numa"`
	// State is the kernel's word in lower case, such as active, init or down.
	State string `json:"state"`
	// Link is InfiniBand, or Ethernet for RoCE and iWARP.
	Link string `json:"link"`
	// Gbps is the link's rate in Gbit/s, or 0 if it is unknown.
	Gbps float64 `json:"gbps"`
}

// String names the port as HIER_IFACE does, such as mlx5_0:1.
func (p Port) String() string { return p.Device + ":" + strconv.Itoa(p.Number) }

// IsActive reports whether the port can carry data.
func (p Port) IsActive() bool { return p.State == "active" }

func (fs sysfs) ports(devices []Device) []Port {
	ports := []Port{}
	for _, device := range devices {
		dir := rdmaDir + "/" + device.Name + "/ports"
		for _, number := range fs.numbered(dir, "") {
			file := func(name string) string { return fs.text(dir, strconv.Itoa(number), name) }
			_, state, _ := strings.Cut(file("state"), ": ") // as in "4: ACTIVE"
			rate, _, _ := strings.Cut(file("rate"), " ")    // as in "100 Gb/sec (4X EDR)"
			gbps, _ := strconv.ParseFloat(rate, 64)
			ports = append(ports, Port{device.Name, number, device.NUMA, strings.ToLower(state), file("link_layer"), gbps})
		}
	}
	return ports
}
