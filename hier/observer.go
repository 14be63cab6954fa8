package hier

import (
	"os"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
)

// An observer logs and records a communicator's calls.
type observer struct {
	userLog *zap.Logger // nil unless the program gave one
	log     *zap.Logger
	// observing is all that a call looks at while logging and tracing are off.
	observing bool
	logged    map[planKey]bool
	calls     int64
}

// A planKey is what makes one plan distinct from another, for the log.
type planKey struct {
	kind      call.Kind
	method    string
	algorithm *inter.Algorithm
	why       string
}

func newLogger(userLog *zap.Logger, levelName string) *zap.Logger {
	if userLog != nil {
		return userLog
	}
	level, err := zapcore.ParseLevel(levelName)
	if err != nil { // it is off
		return zap.NewNop()
	}
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), level)).Named("hiercoll")
}

func (o *observer) init(userLog *zap.Logger, level string, worldRank int) {
	o.userLog, o.log = userLog, newLogger(userLog, level).With(zap.Int("rank", worldRank))
	o.logged = map[planKey]bool{}
}

// startObserving is called once the communicator can run.
func (c *Comm) startObserving() {
	c.phases = c.job.trace.NewPhases(c.Size())
	c.observing = c.phases != nil || c.log.Core().Enabled(zap.InfoLevel)
	if c.localRank == 0 {
		for _, fallback := range c.fallbacks() {
			c.log.Info(fallback)
		}
	}
}

// fallbacks says where the communicator takes a slower path than the machines seem to offer.
func (c *Comm) fallbacks() (reasons []string) {
	if !c.settings.SHM && c.localSize > 1 {
		reasons = append(reasons, "the ranks of this node use the network, because HIER_SHM is off")
	}
	if c.settings.Reproducible && c.settings.SHM && len(c.levels.layout.Nodes) > c.nodes() {
		reasons = append(reasons, "some ranks of one node use the network, because HIER_REPRODUCIBLE is on and they are not "+
			"one subtree of the sum; give each node 2, 4, 8, ... consecutive ranks")
	}
	self := c.job.Mesh.Peers[c.job.Rank]
	for _, worldRank := range c.worldRanks {
		if peer := c.job.Mesh.Peers[worldRank]; peer.Machine == self.Machine && peer.Node != self.Node {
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

func (c *Comm) callEnded(kind call.Kind, err error) {
	p := c.last
	if err != nil || kind >= call.NumDataKinds {
		c.phases.End(kind.String(), nil, err)
		return
	}
	key := planKey{kind, c.method(p), p.Algorithm, p.Why}
	if c.phases != nil {
		c.phases.End(kind.String(), map[string]any{
			"call": p.Signature.String(), "bytes": p.Bytes(c.Size()), "method": key.method, "algorithm": algorithmName(p),
		}, nil)
	}
	level, message := zap.DebugLevel, "call"
	if !c.logged[key] {
		c.logged[key], level, message = true, zap.InfoLevel, "plan"
	}
	if entry := c.log.Check(level, message); entry != nil && (c.rank == 0 || c.log.Core().Enabled(zap.DebugLevel)) {
		transport := "none"
		if p.Algorithm != nil {
			transport = c.transport().Name
		}
		entry.Write(zap.Stringer("call", p.Signature), zap.String("method", key.method), zap.String("algorithm", algorithmName(p)),
			zap.String("transport", transport), zap.String("why", p.Why))
	}
}
