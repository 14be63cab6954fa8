package gpuipc

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/hooks"
)

// A Comm is a communicator for GPU memory. Each rank has one GPU, which others may share.
//
// Its collective calls are ordered, as a hier.Comm's are, even on different
// streams. Its other calls may be made from any goroutine.
type Comm struct {
	*device
	*layout
	rank   int
	inside hooks.Comm // of world

	world  subComm
	domain subComm // the node's ranks; unused if they are apart
	lane   subComm // empty unless this rank leads one

	// main is the stream of all collectives, which keeps them in order.
	main     cuda.Stream
	link     cuda.Event
	peers    *peers    // nil on an island of one
	pipeline *pipeline // nil unless this rank leads a lane

	regions       map[uint64]*region // by the allocation's ID
	registrations uint64

	owned   ownedObjects
	life    sync.RWMutex // calls hold it shared, and Close alone
	calling atomic.Bool
	closing atomic.Bool
	failure atomic.Pointer[error]
}

// New returns a communicator of c's ranks and settings, in which this rank uses
// the GPU of an ordinal: see [PickDevice]. Every rank must call New. Its calls are
// independent of c's. Close it before the world.
func New(ctx context.Context, c *hier.Comm, device int) (*Comm, error) {
	world, err := c.Dup(ctx)
	if err != nil {
		return nil, callError("New", err)
	}
	g := &Comm{rank: world.Rank(), inside: hooks.Of(world), world: subComm{Comm: world}, regions: map[uint64]*region{}}
	if g.device, err = openDevice(device, g.rank); err == nil {
		err = g.within(func() error { return g.setUp(ctx) })
	}
	if err != nil {
		err = g.fail("New", err)
		_ = g.Close() // the first error says more
		return nil, err
	}
	return g, nil
}

// Rank is this process's number in the communicator, from 0.
func (c *Comm) Rank() int {
	if c == nil {
		return -1
	}
	return c.rank
}

// Size is the number of ranks.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return c.world.Size()
}

func (c *Comm) setUp(ctx context.Context) (err error) {
	if c.main, err = c.newStream(); err != nil {
		return err
	}
	if c.link, err = c.driver.NewEvent(false); err != nil {
		return err
	}
	c.owned.add(c.link, func() error { return c.driver.DestroyEvent(c.link) })

	nodeOf := c.inside.NodeOf
	c.domain.ranks = ranksOn(nodeOf, nodeOf[c.rank])
	if c.domain.Comm, err = c.world.SplitType(ctx, hier.Node); err != nil {
		return err
	}
	why, err := c.tryIPC(ctx)
	if err != nil {
		return err
	}
	apart, err := c.agreeOnDomains(ctx, why)
	if err != nil {
		return err
	}
	c.layout = newLayout(nodeOf, apart, &c.inside.Settings.Values)
	if why := apart[nodeOf[c.rank]]; why != "" {
		if err := c.giveUpIPC(ctx, why); err != nil {
			return err
		}
	}
	if c.distributed() {
		if err := c.joinLane(ctx); err != nil {
			return err
		}
	}
	return hier.Barrier(ctx, c.world.Comm) // so that New fails on all ranks or none
}

// agreeOnDomains returns, for each node on which some rank cannot use IPC, the first such rank's reason.
func (c *Comm) agreeOnDomains(ctx context.Context, own string) (map[int]string, error) {
	reasons, err := gather(ctx, c.world.Comm, own)
	apart := map[int]string{}
	for rank, why := range reasons {
		node := c.inside.NodeOf[rank]
		apart[node] = cmp.Or(apart[node], why)
	}
	return apart, err
}

func (c *Comm) giveUpIPC(ctx context.Context, why string) error {
	level, tried := zap.InfoLevel, c.peers
	if tried != nil { // nobody asked for this
		level = zap.WarnLevel
	}
	if c.domain.Rank() == 0 {
		c.inside.Log.Log(level, "this node stages GPU memory through the host: "+why)
	}
	if c.peers = nil; tried == nil {
		return nil
	}
	return c.domain.renumber(tried.close(ctx, func() error { return nil }))
}

func (c *Comm) joinLane(ctx context.Context) (err error) {
	index := c.localIndexOf[c.rank]
	if index >= c.lanes {
		index = -1
	}
	if c.lane.Comm, err = c.world.Split(ctx, index, c.domainOf[c.rank]); err != nil || index < 0 {
		return err
	}
	c.lane.ranks = c.ranksOfLane(index)
	c.pipeline, err = c.newPipeline()
	return err
}
