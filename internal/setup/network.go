package setup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A network is how a communicator reaches other nodes. It starts on the base provider,
// which works everywhere, and moves to a better one if that passes a trial on all its ranks.
type network struct {
	provider        string      // the name of the one in use
	choice          coll.Choice // what explanations say
	datagrams       string      // the kind of datagram that multicast uses, if it is on
	multicastFailed bool
	// alternative is the kind of device that passed the trial: see transport.Channel.
	alternative int
	// refused says why a provider failed its trial, so that communicators made from this one need not try it.
	refused map[string]string
}

// Provider is the name of the provider that the lanes use.
func (p *Path) Provider() string { return p.network.provider }

// Transport is the provider's name as `hiercoll explain` and the log show it.
func (p *Path) Transport() string { return p.network.choice.Name }

func (j *Job) provider(name string) transport.Provider {
	return j.providers[slices.IndexFunc(j.providers, func(p transport.Provider) bool { return p.Capabilities().Name == name })]
}

func (j *Job) baseProvider() transport.Provider { return j.providers[len(j.providers)-1] }

func (p *Path) openBaseLanes() error {
	if name := p.Settings.Net; name != "auto" && name != config.NetMPI { // check the requested provider even if this job needs no network
		if err := p.Job.provider(name).Probe(); err != nil {
			return fault.New(fault.Invalid, p.Rank, "%s=%s cannot run: %w", config.Net, name, err)
		}
	}
	base := p.Job.baseProvider()
	transports, err := base.Open(p.Group, p.Engine.Channels(), p.Log)
	p.Engine.SetTransports(transports, false)
	p.network = network{provider: base.Capabilities().Name, choice: predictTransport(p.Settings), refused: map[string]string{}}
	p.useLink(p.ParentLink)
	return err
}

// OpenEndpoint returns this rank's end of the communicator's messages.
func (p *Path) OpenEndpoint() *p2p.Endpoint {
	return p2p.Open(p2p.Setup{
		Group: p.Group, Rank: p.Rank, NodeOf: plan.Sharers(p.Members, &p.Settings.Values), Dial: p.dial,
		Waiter: wait.Waiter{Goroutines: p.Waiter.Goroutines || p.OnGPU, Backoff: wait.Backoff{UnderQuota: p.Job.underQuota}},
	})
}

// dial returns the Transport of one link for messages. Each link has its own Transport, so that each can have a send and a receive in progress.
func (p *Path) dial(name string, peer int) (p2p.Connection, error) {
	provider := p.Job.provider(name)
	channel := transport.Channel{Name: "messages", Ranks: []int{p.Rank, peer}, NUMA: p.Members[p.Rank].NUMA, Turn: p.LocalRank, Alternative: p.network.alternative}
	transports, err := provider.Open(p.Group, []transport.Channel{channel}, p.Log)
	if err != nil {
		return p2p.Connection{}, err
	}
	// Both ends must cut a message into the same stripes, so they go by the one that has more peers.
	link, peers := p.Link(), max(p.remotePeers(p.Rank), p.remotePeers(peer))
	transport.Spread(transports[0], p.connections(link, 1, peers))
	return p2p.Connection{Transport: transports[0], JoinBytes: provider.Capabilities().JoinBytes, Link: link, Peers: peers}, nil
}

// remotePeers counts the ranks outside a rank's node.
func (p *Path) remotePeers(rank int) int {
	return len(p.RanksWhere(func(other int) bool { return p.Members[other].Node != p.Members[rank].Node }))
}

// needsNetwork reports whether these ranks, under some settings, would have any lane.
func (p *Path) needsNetwork(settings *config.Config) bool {
	return len(p.NodeRanks) < p.Size() || p.Size() > 1 && (!settings.SHM || settings.UsesLinear())
}

// lacking lists the ranks whose machines do not offer a provider.
func (p *Path) lacking(provider transport.Provider) []int {
	return p.RanksWhere(func(rank int) bool { return !provider.Offered(p.peer(rank)) })
}

// wants reports whether a new communicator should try a provider.
func (p *Path) wants(provider transport.Provider) bool {
	switch lacking := p.lacking(provider); {
	case !p.needsNetwork(p.Settings):
		return false
	case p.Settings.Net != "auto" || len(lacking) == 0:
		return true
	case len(lacking) < p.Size():
		p.fallBack(provider, p.Labels.Sprintf("there is no %s on the machine of %v", provider.Capabilities().Hardware, phrase.Ranks(lacking)))
	}
	return false
}

// fallBack says why the communicator does not use a provider that some of its machines offer.
func (p *Path) fallBack(provider transport.Provider, why string) {
	p.network.choice.Why = why
	if p.LocalRank == 0 {
		p.Log.Info(fmt.Sprintf("nodes talk over %s and not %s, because %s", strings.ToUpper(p.network.provider), provider.Capabilities().Name, why))
	}
}

// A Child is a communicator that is being set up, in a call of its parent. The world is its own parent, as is the result of Shrink or Grow.
type Child struct {
	*Path       // nil on a rank that Split leaves out
	Ranks []int // in the parent
}

// Upgrade is the second stage of set-up. It moves child to the best provider that works, and tries its multicast.
// All ranks of the parent p take part, so that a failure of p also ends the trials. All children of the call have the given settings.
func (p *Path) Upgrade(c step.Call, child Child, settings *config.Config) error {
	if !p.needsNetwork(settings) {
		return nil
	}
	candidate := child
	for _, provider := range p.Job.providers[:len(p.Job.providers)-1] {
		hasPassed, err := p.tryProvider(c, candidate, provider, settings)
		if err != nil {
			return err
		} else if hasPassed {
			candidate = Child{} // this child is done, but must still take part in other children's trials
		}
	}
	if settings.UsesMulticast() {
		return p.tryMulticast(c, child)
	}
	return nil
}
