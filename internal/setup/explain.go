package setup

import (
	"errors"
	"net/netip"
	"os"
	"strings"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// Cluster describes the communicator's ranks, for explaining a call.
func (p *Path) Cluster() *coll.Cluster {
	n := &p.network
	return &coll.Cluster{Members: p.Members, Settings: &p.Settings.Values, Transport: p.transportChoice(), Link: p.Link(),
		Datagrams: n.datagrams, MulticastFailed: n.multicastFailed, GPUs: p.gpus.Load(), Fallbacks: p.fallbacks()}
}

// PredictCluster describes ranks in a layout such as "6x4" that each have a core. It reads the settings as Init does.
func PredictCluster(layout string, options *config.Options) (*coll.Cluster, error) {
	settings, settingsErr := config.Load(options.Given, os.Environ())
	nodeOf, layoutErr := plan.ParseSpec(layout)
	if err := errors.Join(options.Err, settingsErr, layoutErr); err != nil {
		return nil, err
	}
	c := &coll.Cluster{Settings: &settings.Values, Transport: predictTransport(settings)}
	for rank, node := range nodeOf {
		c.Members = append(c.Members, plan.Member{Place: host.Unpinned, Node: node})
		if options.Places != nil {
			c.Members[rank].Place = options.Places[rank]
		}
	}
	if options.OnGPU {
		if c.GPUs = predictGPUs(c.Members, c.Settings); c.GPUs.WhyNotDirect == "" {
			c.Transport = coll.Choice{Name: "verbs", Why: "GPUDirect RDMA needs them"}
		}
	}
	return c, nil
}

// predictTransport is the transport of ranks whose machines are not known to have any special hardware.
func predictTransport(settings *config.Config) coll.Choice {
	if settings.Net != "auto" {
		return coll.Choice{Name: settings.Net, Why: config.Net + " says so"}
	} else if settings.Encrypt == config.On {
		return coll.Choice{Name: "tcp", Why: config.Encrypt + " is on, and only TCP has TLS"}
	}
	providers, hardware := transport.Providers(&settings.Values), []string{}
	for _, p := range providers[:len(providers)-1] {
		hardware = append(hardware, p.Capabilities().Hardware)
	}
	return coll.Choice{Name: providers[len(providers)-1].Capabilities().Name, Why: "no node is known to have an " + strings.Join(hardware, " or an ")}
}

// fallbacks says where the communicator takes a slower path than the machines seem to offer.
func (p *Path) fallbacks() (reasons []string) {
	nodes, self, isApart := map[int]bool{}, p.peer(p.Rank), false
	for _, peer := range p.Job.Plane.Peers(p.IDs) {
		nodes[peer.Node], isApart = true, isApart || peer.Machine == self.Machine && peer.Node != self.Node
	}
	if !p.Settings.SHM && len(p.NodeRanks) > 1 {
		reasons = append(reasons, "the ranks of this node use the network, because HIER_SHM is off")
	}
	if p.Settings.Reproducible && p.Settings.SHM && len(p.Layout.Nodes) > len(nodes) {
		reasons = append(reasons, "some ranks of one node use the network, because HIER_REPRODUCIBLE is on and they are not "+
			"one subtree of the sum; give each node 2, 4, 8, ... consecutive ranks")
	}
	if p.Settings.Encrypt != config.Off && p.Settings.Encrypt != config.On && p.IsWorld && len(p.PublicRanks()) > 0 {
		reasons = append(reasons, "TCP links that leave private networks are encrypted, unless HIER_ENCRYPT is off")
	}
	if isApart {
		reasons = append(reasons, "some ranks of this machine count as another node and are reached over the network: "+
			"they have another HIER_NODE, user or network namespace (containers can meet through HIER_SOCKET_DIR)")
	}
	return reasons
}

// PublicRanks lists the ranks that this rank reaches over a public network.
func (p *Path) PublicRanks() []int {
	isPublic := map[netip.Addr]bool{}
	return p.RanksWhere(func(rank int) bool {
		ip := p.Group.IP(rank)
		if _, isKnown := isPublic[ip]; !isKnown {
			isPublic[ip] = p.Members[rank].Node != p.Members[p.Rank].Node && wire.IsPublic(p.Group.IP(p.Rank), ip)
		}
		return isPublic[ip]
	})
}
