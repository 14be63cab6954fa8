package setup

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// socketBudget bounds the connections of one lane, or of a communicator's messages, unless each peer has only one.
const socketBudget = 128

// A measurement is a link, and the hosts that it was measured among.
type measurement struct {
	link        plan.Link
	hosts       map[netip.Addr]bool
	connections int // the setting
}

// lastMeasured saves measuring again after a Shrink, and for each further PyTorch group or MPI communicator.
var lastMeasured atomic.Pointer[measurement]

// Link is what the ranks know of the network between their hosts.
func (p *Path) Link() plan.Link {
	if link := p.link.Load(); link != nil {
		return *link
	}
	return plan.Link{}
}

func (p *Path) spansHosts() bool {
	return p.Layout.Distributed() && !transport.Channel{Ranks: p.AllRanks()}.IsOnOneHost(p.Group)
}

// crossesHostsOverBase reports whether the lanes reach other hosts over the base provider, whose speed only a measurement can tell.
func (p *Path) crossesHostsOverBase() bool {
	return p.Provider() == p.Job.baseProvider().Capabilities().Name && p.spansHosts()
}

// Measure is the last stage of set-up, for a communicator that has no parent.
func (p *Path) Measure(c step.Call) error {
	if p.Job.skipsProbe || !p.crossesHostsOverBase() {
		return nil
	}
	link, err := p.recallLink(c)
	if err == nil && link.Rate == 0 {
		if link, err = p.probeLink(c); err == nil {
			p.rememberLink(link)
		}
	}
	if err != nil {
		return err
	}
	if p.useLink(link); p.Rank == 0 {
		p.Log.Info(p.describeLink())
	}
	return step.Barrier(c) // so no rank is asked for messages before it knows the link
}

func (p *Path) rememberLink(link plan.Link) {
	m := &measurement{link, map[netip.Addr]bool{}, p.Settings.Connections}
	for rank := range p.Size() {
		m.hosts[p.Group.IP(rank)] = true
	}
	lastMeasured.Store(m)
}

// recallLink agrees on what any rank has measured among these hosts. If none has, the Link is zero.
func (p *Path) recallLink(c step.Call) (plan.Link, error) {
	var own plan.Link
	if m := lastMeasured.Load(); m != nil && m.connections == p.Settings.Connections &&
		len(p.RanksWhere(func(rank int) bool { return m.hosts[p.Group.IP(rank)] })) == p.Size() {
		own = m.link
	}
	values := []int64{int64(own.RoundTrip), int64(own.Rate), int64(own.Connections)}
	err := step.MaxOfEach(c, values)
	return plan.Link{RoundTrip: time.Duration(values[0]), Rate: int(values[1]), Connections: int(values[2])}, err
}

// useLink fits the lanes, the plans and later links for messages to a link. All ranks call it at one point.
func (p *Path) useLink(link plan.Link) {
	if !p.spansHosts() {
		link = plan.Link{}
	} else if link.Rate > 0 && p.Settings.Connections != config.Auto {
		link.Connections = p.Settings.Connections
	}
	p.link.Store(&link)
	p.Engine.SetLink(link, p.connections(link, p.Layout.Lanes, coll.MostPeers(p.Layout, &p.Settings.Values)))
}

// connections is how many each of some channels has to a peer, given how many peers it may have.
func (p *Path) connections(link plan.Link, channels, peers int) int {
	wanted := link.Connections
	if p.Settings.Connections != config.Auto {
		wanted = p.Settings.Connections
	}
	return max(1, min((wanted+channels-1)/channels, socketBudget/max(1, peers)))
}

func (p *Path) describeLink() string {
	link := p.Link()
	return fmt.Sprintf("the hosts measured a round trip of %v, and %.3g Gbit/s over %d connection(s)", link.RoundTrip, float64(link.Rate)*8/1e9, link.Connections)
}

func (p *Path) transportChoice() coll.Choice {
	choice := p.network.choice
	if p.Link().Rate > 0 && !p.IsLent() {
		choice.Why += "; " + p.describeLink()
	}
	return choice
}
