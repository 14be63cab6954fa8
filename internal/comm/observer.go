package comm

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/status"
)

// An observer logs and records a communicator's calls.
type observer struct {
	userLog *zap.Logger // nil unless the program gave one
	log     *zap.Logger
	// enabled is all that a call looks at while logging and tracing are off.
	enabled bool
	logged  map[planKey]bool
	calls   int64
	planRan bool // the call in progress has run the engine's last plan

	waitedForArrival time.Duration
	mostWaited       atomic.Int64 // that Stats has given
	history          status.Recorder
	blocking         atomic.Pointer[blocking]
}

// A planKey is what makes one plan distinct from another, for the log.
type planKey struct {
	kind      call.Kind
	method    string
	algorithm coll.Choice
}

// startObserving is called once the communicator can run.
func (c *Comm) startObserving() {
	c.engine.Phases = c.job.trace.NewPhases(c.Name(), c.Size())
	c.observer.history.Start()
	c.observer.enabled = c.engine.Phases != nil || c.Log().Core().Enabled(zap.InfoLevel)
	if c.localRank == 0 {
		for _, fallback := range c.fallbacks() {
			c.Log().Info(fallback)
		}
	}
}

// fallbacks says where the communicator takes a slower path than the machines seem to offer.
func (c *Comm) fallbacks() (reasons []string) {
	if !c.settings.SHM && c.localSize > 1 {
		reasons = append(reasons, "the ranks of this node use the network, because HIER_SHM is off")
	}
	if c.settings.Reproducible && c.settings.SHM && len(c.layout.Nodes) > c.nodes() {
		reasons = append(reasons, "some ranks of one node use the network, because HIER_REPRODUCIBLE is on and they are not "+
			"one subtree of the sum; give each node 2, 4, 8, ... consecutive ranks")
	}
	if c.settings.Encrypt != config.Off && c.settings.Encrypt != config.On && c.isWorld && len(c.PublicRanks()) > 0 {
		reasons = append(reasons, "TCP links that leave private networks are encrypted, unless HIER_ENCRYPT is off")
	}
	for rank := range c.members {
		if peer, self := c.peer(rank), c.peer(c.rank); peer.Machine == self.Machine && peer.Node != self.Node {
			return append(reasons, "some ranks of this machine count as another node and are reached over the network: "+whyApart)
		}
	}
	return reasons
}

func (c *Comm) nodes() int {
	nodes := map[int]bool{}
	for _, member := range c.members {
		nodes[member.Node] = true
	}
	return len(nodes)
}

const whyApart = "they have another HIER_NODE, user or network namespace (containers can meet through HIER_SOCKET_DIR)"

// recordCall writes a call that has ended to the trace and the log. Rank 0 logs each distinct plan once, and all ranks debug every call.
func (c *Comm) recordCall(kind call.Kind, err error) {
	o, phases := &c.observer, c.engine.Phases
	planRan := o.planRan
	o.planRan = false
	if err != nil || !planRan {
		phases.End(kind.String(), map[string]any{"call": c.monitor.signature.String()}, err)
		o.log.Debug("call", zap.Stringer("call", c.monitor.signature), zap.Error(err))
		return
	}
	p := c.engine.Last()
	key := planKey{kind, p.MethodName(c.Size()), p.Algorithm()}
	if phases != nil {
		phases.End(kind.String(), map[string]any{
			"call": p.Signature.String(), "bytes": p.DataBytes(c.Size()), "method": key.method, "algorithm": key.algorithm.Name,
		}, nil)
	}
	level, message := zap.DebugLevel, "call"
	if !o.logged[key] {
		o.logged[key], level, message = true, zap.InfoLevel, "plan"
	}
	if entry := o.log.Check(level, message); entry != nil && (c.rank == 0 || o.log.Core().Enabled(zap.DebugLevel)) {
		transport := c.network.choice.Name
		if key.algorithm.Name == "none" {
			transport = "none"
		}
		entry.Write(zap.Stringer("call", p.Signature), zap.String("method", key.method), zap.String("algorithm", key.algorithm.Name),
			zap.String("transport", transport), zap.String("why", key.algorithm.Why))
	}
}
