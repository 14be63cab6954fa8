package hier

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/inter/verbs"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// trialPatience outlasts a queue pair's retries, whose error says more than a silence.
	trialPatience = 10 * time.Second
	// objectionBytes bounds the reason that a rank gives for not using verbs.
	objectionBytes = 512
)

// A move takes a new communicator's lanes from TCP to verbs.
type move struct {
	comm       *Comm
	lanes      []movingLane
	transports []*verbs.Transport
}

type movingLane struct {
	*lane
	leaders []int
}

// tryVerbs ends the call that makes child, whose ranks are these of c. The child
// is c itself in Init, and nil on a rank that Split leaves out. The talk runs on
// c, whose failure must end it too. Where there is no RDMA, there is none.
func (c *Comm) tryVerbs(kind call.Kind, child *Comm, ranks []int, settings *config.Config) error {
	m := &move{comm: child}
	defer m.abandon()
	required := settings.Net == "verbs"
	switch {
	case settings.Net == "tcp" || !c.needsNetwork(settings) || !required && len(c.ranksWhere(c.hasRDMA)) < 2:
		return nil
	case !required && c.network.refused:
		if m.isOn() {
			child.network.refused = true
			child.fallBack(c.network.Why)
		}
		return nil
	}
	for _, step := range []func() error{m.open, func() error { return m.try(&c.monitor) }} {
		var own error
		if m.isOn() {
			own = step()
		}
		objector, why, err := c.hearObjections(own, ranks)
		switch {
		case err != nil:
			return err
		case why != "" && required:
			c.monitor.round++ // the others find this too, but only once their own gathering is done
			return fault.New(fault.System, objector, "%s=verbs cannot run: %s", config.Net, why)
		case why != "":
			child.network.refused = true
			child.fallBack(fmt.Sprintf("rank %d cannot use verbs: %s", c.worldRanks[objector], why))
		}
	}
	err := c.exchange(call.Signature{Kind: kind}, nil, nil)
	if err == nil && m.isOn() {
		m.finish()
	}
	return err
}

// hearObjections has every rank bring its error or nil, and returns the first among some ranks.
func (c *Comm) hearObjections(own error, among []int) (objector int, why string, err error) {
	objects, text := []byte{0}, make([]byte, objectionBytes)
	if own != nil {
		objects[0] = 1
		copy(text, own.Error())
	}
	all, err := c.gatherBytes(objects)
	if err != nil || !slices.Contains(all, 1) {
		return 0, "", err
	}
	texts, err := c.gatherBytes(text)
	// A rank that only heard nothing is likely the victim of one that knows more.
	for _, rank := range among {
		theirs := texts[rank*objectionBytes:][:objectionBytes]
		if all[rank] == 1 && (why == "" || isSilence([]byte(why)) && !isSilence(theirs)) {
			objector, why = rank, string(bytes.ToValidUTF8(bytes.TrimRight(theirs, "\x00"), nil))
		}
	}
	return objector, why, err
}

func (m *move) isOn() bool { return m.comm != nil && m.comm.network.wantsVerbs }

// open makes a transport for each lane that this rank leads.
func (m *move) open() (err error) {
	c := m.comm
	var specs []verbs.Lane
	for _, l := range []*levels{c.levels, c.flat} {
		for i := 0; l != nil && i < len(l.lanes); i++ {
			if err := c.findPorts(); err != nil {
				return err
			}
			index := l.lanes[i].index
			spec := verbs.Lane{Port: c.portFor(len(specs)), Socket: flatSocket + 1 + index, Peers: len(l.layout.Nodes) - 1}
			if l == c.flat {
				spec.Socket += flatSocket // its segment is Go's memory
			} else {
				spec.Chunks = l.node.LaneMemory(index)
			}
			specs, m.lanes = append(specs, spec), append(m.lanes, movingLane{&l.lanes[i], l.layout.LeadersOf(index)})
			c.log.Info("verbs lane", zap.Int("lane", index), zap.Stringer("port", spec.Port))
		}
	}
	m.transports, err = verbs.Open(c.group, specs, c.log)
	return err
}

// portFor picks the port of the nth lane that this rank leads. The ranks of a NUMA node take turns at its ports.
func (c *Comm) portFor(nth int) verbs.Port {
	me := c.members[c.rank]
	alike := c.ranksWhere(func(rank int) bool { return c.members[rank].Node == me.Node && c.members[rank].NUMA == me.NUMA })
	return verbs.Nearest(c.network.ports, me.NUMA, slices.Index(alike, c.rank)+nth*len(alike))
}

// try runs each lane's trial. All ranks take their lanes in the same order.
func (m *move) try(parent *monitor) error {
	c := m.comm
	w := &wait.Waiter{Bell: c.waiter.Bell, Goroutines: c.waiter.Goroutines, Monitor: trialMonitor{parent}}
	parent.round++ // a fault in the gathering that follows ends the trial too
	for i, l := range m.lanes {
		me, size := slices.Index(l.leaders, c.rank), len(l.leaders)
		if err := m.transports[i].Trial(w, l.leaders[(me+1)%size], l.leaders[(me+size-1)%size]); err != nil {
			return err
		}
	}
	return nil
}

func (m *move) finish() {
	c := m.comm
	for i, l := range m.lanes {
		l.Close()
		l.Lane = inter.NewLane(m.transports[i], l.leaders, &c.meter)
		l.SetInbox(m.transports[i].Inbox())
	}
	if m.transports = nil; c.settings.Net == "auto" {
		c.network.Choice = Choice{"verbs", "every node has an active RDMA port, and a trial exchange worked"}
	}
}

func (m *move) abandon() {
	for _, t := range m.transports {
		t.Close()
	}
}

var errSilence = fmt.Errorf("check that the nodes' RDMA ports reach each other, or choose them with %s", config.Iface)

func isSilence(objection []byte) bool { return bytes.Contains(objection, []byte(errSilence.Error())) }

// A trialMonitor ends a trial when its call must end, or when its patience does.
type trialMonitor struct{ *monitor }

func (m trialMonitor) Stalled(idle time.Duration, _ []int) error {
	patience := trialPatience
	if timeout := m.comm.settings.Timeout; timeout > 0 {
		patience = min(patience, timeout/3) // end before the ranks that are done warn of this one, or time out
	}
	if idle > patience {
		return fmt.Errorf("nothing arrived for %v; %w", patience, errSilence)
	}
	return nil
}
