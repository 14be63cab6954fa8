// Package transport lists the ways to reach other nodes, behind one interface. To add one,
// write a Provider, list it in Providers and add its name to the setting HIER_NET.
// Nothing above this package knows one from another.
package transport

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Provider makes the Transports of one kind of network, for one rank. Any goroutine may call it.
type Provider interface {
	Capabilities() Capabilities
	// Offered reports whether a rank's machine seemed, at start-up, to have the hardware.
	Offered(peer *control.Peer) bool
	// Probe says why this rank cannot use the provider. It involves no other rank.
	Probe() error
	// Open returns a Transport for each channel. It involves no other rank: links are made on first use.
	Open(group *control.Group, channels []Channel, log *zap.Logger) ([]inter.Transport, error)
	// Trial sends a pattern to one rank of a channel, and checks the pattern that another sends.
	// All ranks of the channel call it. The Monitor of w bounds it.
	Trial(w *wait.Waiter, t inter.Transport, to, from int) error
	// Multicast joins a group for a channel. It involves no other rank.
	Multicast(group *control.Group, channel Channel, address netip.AddrPort) (multicast.Datagrams, error)
}

// Capabilities say what a Provider is, and what its Transports can do.
type Capabilities struct {
	// Name is the value of HIER_NET that asks for it.
	Name string
	// Hardware is what a machine needs for it, such as "active RDMA port".
	Hardware string
	// Datagrams names what its multicast sends.
	Datagrams string
	// JoinBytes is the longest message that is worth sending in one piece with its
	// header, and that a receiver may then read as two.
	JoinBytes int
	// Registers says that its Transports are inter.AsyncTransports, which copy all that is not in a Channel's Memory.
	Registers bool
}

// A Channel is one stream of messages among some ranks of a communicator, apart from all its other streams.
type Channel struct {
	// Name is the same on all those ranks, and tells the channel from the communicator's others.
	Name string
	// Number tells a lane from the others, as Name does.
	Number int
	Ranks  []int
	// Memory is where most messages will lie, if that is not in Go's heap. A device may hold on to it.
	Memory []byte
	// Reduces says that what arrives is mostly reduced, and so can use an inbox: see InboxOf.
	Reduces bool
	// NUMA is where this rank runs. Channels with successive Turns should take different devices, if several are as near.
	NUMA, Turn int
	// Alternative is which kind of device to use, counting from the best. A rank that has fewer kinds takes its last.
	Alternative int
	// GPU is set if Memory is a GPU's. All messages then lie there. See ProbeGPU.
	GPU *GPU
}

// A GPU is the owner of a Channel's Memory.
type GPU struct {
	PCI    string // its address, as sysfs writes it
	DMABuf sys.FD // the Memory, or sys.NoFD
}

// IsOnOneHost reports whether the channel's ranks are simulated nodes, which have one address.
func (c Channel) IsOnOneHost(group *control.Group) bool {
	return !slices.ContainsFunc(c.Ranks, func(rank int) bool { return group.IP(rank) != group.IP(c.Ranks[0]) })
}

// Providers returns a rank's providers, the best first. The last works on every
// machine, and a communicator starts on it.
var Providers = func(settings *config.Values) []Provider {
	return []Provider{&verbsProvider{settings: settings}, tcpProvider{}}
}

// Registers is that Capability of the Provider with a name, if there is one.
func Registers(settings *config.Values, name string) bool {
	return slices.ContainsFunc(Providers(settings), func(p Provider) bool { return p.Capabilities().Name == name && p.Capabilities().Registers })
}

// Alternatives is how many kinds of device a Provider has on this rank.
func Alternatives(p Provider) int {
	if p, hasKinds := p.(interface{ Kinds() int }); hasKinds {
		return p.Kinds()
	}
	return 1
}

// ProbeGPU says why a Provider cannot open a channel in a GPU's memory, as far as that shows without trying.
func ProbeGPU(p Provider, c Channel) error {
	if p, reachesGPUs := p.(interface{ ProbeGPU(Channel) error }); reachesGPUs {
		return p.ProbeGPU(c)
	}
	return fmt.Errorf("the nodes talk over %s", strings.ToUpper(p.Capabilities().Name))
}

// InboxOf returns memory into which a Transport receives with no copy, if it has any.
func InboxOf(t inter.Transport) []byte {
	if t, hasInbox := t.(interface{ Inbox() []byte }); hasInbox {
		return t.Inbox()
	}
	return nil
}

// Spread gives a Transport so many connections to each peer, if it has connections. Both ends call it between the same two messages.
func Spread(t inter.Transport, connections int) {
	if t, hasConnections := t.(interface{ Spread(int) }); hasConnections {
		t.Spread(connections)
	}
}

// RoundTrip is the shortest that a Transport has seen to a rank, or 0 if it does not know.
func RoundTrip(t inter.Transport, rank int) time.Duration {
	if t, knows := t.(interface{ RoundTrip(int) time.Duration }); knows {
		return t.RoundTrip(rank)
	}
	return 0
}
