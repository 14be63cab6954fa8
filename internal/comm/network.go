package comm

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// A network is how a communicator reaches other nodes. It starts on the provider that
// works everywhere, and moves to a better one if that passes a trial on all its ranks.
type network struct {
	comm            *Comm
	name            string      // of the provider in use
	choice          coll.Choice // what explanations say
	datagrams       string      // what its multicast sends, if it has any
	multicastFailed bool
	// alternative is the kind of device that passed the trial: see transport.Channel.
	alternative int
	// refused says why a provider failed its trial, so that communicators made from this one need not try it.
	refused map[string]string
}

// PredictTransport is the transport of ranks whose machines are not known to have any special hardware.
func PredictTransport(settings *config.Config) coll.Choice {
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

func (n *network) provider(name string) transport.Provider {
	providers := n.comm.job.providers
	return providers[slices.IndexFunc(providers, func(p transport.Provider) bool { return p.Capabilities().Name == name })]
}

// start puts a new communicator's lanes on the provider that works everywhere.
func (n *network) start() error {
	c := n.comm
	if name := c.settings.Net; name != "auto" { // even a job that needs no network says at once if it could have none
		if err := n.provider(name).Probe(); err != nil {
			return fault.New(fault.Invalid, c.rank, "%s=%s cannot run: %w", config.Net, name, err)
		}
	}
	base := c.job.providers[len(c.job.providers)-1]
	transports, err := base.Open(c.group, c.engine.Channels(), c.Log())
	c.engine.SetTransports(transports)
	n.name, n.choice, n.refused = base.Capabilities().Name, PredictTransport(c.settings), map[string]string{}
	return err
}

// dial returns the Transport of one link for messages. Each link needs its own, to have a send and a receive under way.
func (n *network) dial(provider string, peer int) (inter.Transport, transport.Capabilities, error) {
	c, p := n.comm, n.provider(provider)
	channel := transport.Channel{Name: "messages", Ranks: []int{c.rank, peer}, NUMA: c.members[c.rank].NUMA, Turn: c.localRank, Alternative: n.alternative}
	transports, err := p.Open(c.group, []transport.Channel{channel}, c.Log())
	if err != nil {
		return nil, transport.Capabilities{}, err
	}
	return transports[0], p.Capabilities(), nil
}

// isNeeded reports whether the communicator's ranks, under some settings, would have any lane.
func (n *network) isNeeded(settings *config.Config) bool {
	c := n.comm
	return c.localSize < c.Size() || c.Size() > 1 && (!settings.SHM || settings.UsesLinear())
}

// PublicRanks lists the ranks to which this one's links leave private networks.
func (c *Comm) PublicRanks() []int {
	isPublic := map[netip.Addr]bool{}
	return c.ranksWhere(func(rank int) bool {
		ip := c.group.IP(rank)
		if _, isKnown := isPublic[ip]; !isKnown {
			isPublic[ip] = c.members[rank].Node != c.members[c.rank].Node && wire.IsPublic(c.group.IP(c.rank), ip)
		}
		return isPublic[ip]
	})
}

// lacking lists the ranks whose machines do not offer a provider.
func (n *network) lacking(p transport.Provider) []int {
	return n.comm.ranksWhere(func(rank int) bool { return !p.Offered(n.comm.peer(rank)) })
}

// wants reports whether a new communicator should try a provider.
func (n *network) wants(p transport.Provider) bool {
	c, lacking := n.comm, n.lacking(p)
	switch {
	case !n.isNeeded(c.settings):
		return false
	case c.settings.Net != "auto" || len(lacking) == 0:
		return true
	case len(lacking) < c.Size():
		n.fallBack(p, fmt.Sprintf("there is no %s on the machine of %s", p.Capabilities().Hardware, fault.Ranks(lacking)))
	}
	return false
}

// fallBack says why the communicator does not use a provider that some of its machines offer.
func (n *network) fallBack(p transport.Provider, why string) {
	n.choice.Why = why
	if n.comm.localRank == 0 {
		n.comm.Log().Info(fmt.Sprintf("nodes talk over %s and not %s, because %s", strings.ToUpper(n.name), p.Capabilities().Name, why))
	}
}

// upgrade ends the call that makes child, by moving it to the best provider that works, and trying its multicast. The child's
// ranks are these of n's communicator. It is that communicator itself in Init, and nil on a rank that
// Split leaves out. All ranks of the parent take part, so that its failure ends the trials too.
func (n *network) upgrade(child *Comm, ranks []int, settings *config.Config) error {
	if err := n.tryProviders(child, ranks, settings); err != nil || !settings.UsesMulticast() || !n.isNeeded(settings) {
		return err
	}
	return (&multicastTrial{trial: trial{parent: n.comm, ranks: ranks}}).run(child)
}

func (n *network) tryProviders(child *Comm, ranks []int, settings *config.Config) error {
	c := n.comm
	for _, p := range c.job.providers[:len(c.job.providers)-1] {
		name := p.Capabilities().Name
		required := settings.Net == name
		if !required && (settings.Net != "auto" || settings.Encrypt == config.On) {
			continue
		}
		t := &trial{provider: p, parent: c, ranks: ranks, required: required}
		if child != nil && child.network.wants(p) {
			t.child, child.network.alternative = child, n.alternative
		}
		why, refused := n.refused[name]
		switch {
		case !n.isNeeded(settings) || !required && c.Size()-len(n.lacking(p)) < 2: // no child wants it
		case refused && !required:
			t.refuse(why)
		default:
			if err := t.run(); err != nil {
				return err
			}
		}
		if t.child != nil {
			child = nil // it has the best that works, but the ranks of other children may go on
		}
	}
	return nil
}

// Copied is how many bytes this rank's collectives have copied, apart from what its transports copy. No call may be under way.
func (c *Comm) Copied() int64 { return c.engine.Meter.Copied }
