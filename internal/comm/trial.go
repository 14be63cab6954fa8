package comm

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// trialTimeout lets a network device send a lost packet twice more. It does not wait for the device to give up, which takes 30 s.
const trialTimeout = 10 * time.Second

// A trial tests a provider for a new communicator.
type trial struct {
	provider      transport.Provider
	parent, child *Comm // child is nil on a rank that only listens
	ranks         []int // the child's, in the parent
	required      bool
	channels      []transport.Channel
	transports    []inter.Transport
}

// An objection is why a rank cannot use a provider, if it cannot.
type objection struct {
	Text string
	// HeardNothing marks a rank that is likely the victim of one that knows more.
	HeardNothing bool
}

var errHeardNothing = fmt.Errorf("check that the nodes' ports reach each other, or choose them with %s", config.RDMAPorts)

func (t *trial) run() error {
	defer t.closeTransports()
	name := t.provider.Capabilities().Name
	v, err := t.tryAlternatives()
	switch {
	case err != nil:
		return err
	case v.why != "" && t.required:
		return fault.New(fault.System, v.objector, "%s=%s cannot run: %s", config.Net, name, v.why)
	case v.why != "":
		why := fmt.Sprintf("rank %d cannot use %s: %s", t.parent.ids[v.objector], name, v.why)
		if t.child.rank == 0 {
			t.child.Log().Warn(fmt.Sprintf("nodes talk over TCP, which is slower, because %s; %s=tcp ends this warning", why, config.Net))
		}
		t.refuse(why)
	}
	if err := t.parent.Barrier(); err != nil || t.child == nil {
		return err
	}
	t.child.engine.SetTransports(t.transports)
	t.transports, t.child.network.name = nil, name
	if !t.required {
		t.child.network.choice = coll.Choice{Name: name, Why: "every node has an " + t.provider.Capabilities().Hardware + ", and a trial exchange worked"}
	}
	return nil
}

// A verdict is what an attempt has shown.
type verdict struct {
	why       string // this rank's child has failed, if it has
	objector  int
	anyFailed bool // among all children of the parent
}

// tryAlternatives goes on while any rank of the child has another kind of device. If all fail, it returns why the first did.
func (t *trial) tryAlternatives() (result verdict, err error) {
	for tries := t.child != nil; ; {
		v, err := t.attempt(tries, t.open, t.exchangePatterns)
		if tries && (result.why == "" || v.why == "") {
			result = v
		}
		if err != nil || !v.anyFailed {
			return result, err
		}
		hasNext, err := Allgather(t.parent, v.why != "" && t.child.network.alternative+1 < transport.Alternatives(t.provider))
		if err != nil || !slices.Contains(hasNext, true) {
			return result, err
		}
		if tries = v.why != "" && slices.ContainsFunc(t.ranks, func(rank int) bool { return hasNext[rank] }); tries {
			if t.child.rank == 0 {
				t.child.Log().Warn(fmt.Sprintf("the next kind of port is tried, because on rank %d, %s; %s names ports", t.parent.ids[v.objector], v.why, config.RDMAPorts))
			}
			t.closeTransports()
			t.child.network.alternative++
		}
	}
}

// attempt takes the child through some stages, until one fails on any of its ranks. A rank that does not try only listens.
func (t *trial) attempt(tries bool, stages ...func() error) (result verdict, err error) {
	for _, stage := range stages {
		var own error
		if tries && result.why == "" {
			own = stage()
		}
		v, err := t.firstObjection(own)
		if err != nil {
			return verdict{}, err
		}
		if v.why != "" {
			result = v
		}
		result.anyFailed = result.anyFailed || v.anyFailed
	}
	return result, nil
}

func (t *trial) closeTransports() {
	for _, unused := range t.transports {
		unused.Close()
	}
	t.transports = nil
}

func (t *trial) refuse(why string) {
	if t.child != nil {
		t.child.network.refused[t.provider.Capabilities().Name] = why
		t.child.network.alternative = 0
		t.child.network.fallBack(t.provider, why)
		t.child = nil
	}
}

// open makes a transport for each lane that this rank leads.
func (t *trial) open() (err error) {
	c := t.child
	if err := c.engine.Node().Reserve(nil); err != nil { // a device pins its lanes' memory
		return err
	}
	t.channels = c.placedChannels()
	t.transports, err = t.provider.Open(c.group, t.channels, c.Log())
	return err
}

// placedChannels are the lanes that this rank leads. The ranks of a NUMA node take turns at its devices.
func (c *Comm) placedChannels() []transport.Channel {
	me, channels := c.members[c.rank], c.engine.Channels()
	alike := c.ranksWhere(func(rank int) bool { return c.members[rank].Node == me.Node && c.members[rank].NUMA == me.NUMA })
	for i := range channels {
		channels[i].NUMA, channels[i].Turn = me.NUMA, slices.Index(alike, c.rank)+i*len(alike)
		channels[i].Alternative = c.network.alternative
	}
	return channels
}

// waiter waits on the child's bell, and ends with the parent's call.
func (t *trial) waiter() *wait.Waiter {
	return &wait.Waiter{Bell: t.child.engine.Waiter.Bell, Goroutines: t.child.engine.Waiter.Goroutines, Monitor: &trialMonitor{monitor: &t.parent.monitor, ranks: t.ranks}}
}

// exchangePatterns passes a pattern round each lane. All ranks take their lanes in the same order.
func (t *trial) exchangePatterns() error {
	w := t.waiter()
	err := t.parent.monitor.expectRound() // a fault in the Allgather that follows ends the trial too
	for i := 0; err == nil && i < len(t.channels); i++ {
		ranks := t.channels[i].Ranks
		me := slices.Index(ranks, t.child.rank)
		err = t.provider.Trial(w, t.transports[i], ranks[(me+1)%len(ranks)], ranks[(me+len(ranks)-1)%len(ranks)])
	}
	return err
}

// firstObjection has every rank of the parent bring its error or nil, and returns the most telling among the child's ranks.
func (t *trial) firstObjection(own error) (v verdict, err error) {
	objects, err := Allgather(t.parent, own != nil)
	if v.anyFailed = slices.Contains(objects, true); err != nil || !v.anyFailed {
		return v, err
	}
	var best objection
	if own != nil {
		best = objection{fmt.Sprintf("%.512s", own), errors.Is(own, errHeardNothing)}
	}
	all, err := AllgatherJSON(t.parent, best)
	if err != nil {
		return v, err
	}
	best = objection{}
	for _, rank := range t.ranks {
		if objects[rank] && (best.Text == "" || best.HeardNothing && !all[rank].HeardNothing) {
			v.objector, best = rank, all[rank]
		}
	}
	v.why = best.Text
	return v, nil
}

// A trialMonitor ends a trial when its call must end, or when nothing has arrived for too long from ranks that run.
type trialMonitor struct {
	*monitor
	ranks      []int         // the child's, in the parent
	excused    time.Duration // how much of the wait was for a stopped rank
	wasStopped bool
}

func (m *trialMonitor) Stalled(idle time.Duration, awaitedInChild []int) error {
	limit := trialTimeout
	if timeout := m.comm.settings.Timeout; timeout > 0 {
		limit = min(limit, timeout/3) // end before the ranks that are done warn of this one, or time out
	}
	m.excused = min(m.excused, idle)
	if idle-m.excused <= limit && !m.wasStopped {
		return nil
	}
	var awaited []int
	for _, rank := range awaitedInChild {
		awaited = append(awaited, m.ranks[rank])
	}
	isStopped := m.failures.AnySilent(m.ctx, awaited)
	if !isStopped && !m.wasStopped {
		return fmt.Errorf("nothing arrived for %v; %w", limit, errHeardNothing)
	}
	m.excused, m.wasStopped = idle, isStopped
	return m.monitor.Stalled(idle, awaited) // that is no fault of the network's, so only the timeout ends it
}
