package hier

import (
	"fmt"

	"github.com/hiercoll/hiercoll/inter/verbs"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// A network is how a communicator reaches other nodes. It starts on TCP, and
// moves to verbs if all its ranks can: see transport_verbs.go.
type network struct {
	Choice
	// wantsVerbs says that nothing known at start-up rules verbs out.
	wantsVerbs bool
	// refused says that verbs were tried and failed, so children need not try.
	refused bool
	ports   []verbs.Port // this rank's best, once it has looked
}

// transport names the communicator's transport, and why it was chosen.
func (c *Comm) transport() Choice { return c.network.Choice }

func predictTransport(settings *config.Config) Choice {
	if settings.Net != "auto" {
		return Choice{settings.Net, config.Net + " says so"}
	}
	return Choice{"tcp", "no node is known to have an active RDMA port"}
}

// planNetwork decides what can be decided with no exchange.
func (c *Comm) planNetwork() error {
	n := &c.network
	n.Choice = predictTransport(c.settings)
	with := c.ranksWhere(c.hasRDMA)
	switch {
	case c.settings.Net == "verbs":
		// Even a job that needs no network says so at once if it could have none.
		if err := c.findPorts(); err != nil {
			return fault.New(fault.Invalid, c.rank, "%s=verbs cannot run: %w", config.Net, err)
		}
		n.wantsVerbs = c.needsNetwork(c.settings)
	case c.settings.Net == "tcp" || len(with) == 0 || !c.needsNetwork(c.settings):
	case len(with) < c.Size():
		without := c.ranksWhere(func(rank int) bool { return !c.hasRDMA(rank) })
		c.fallBack(fmt.Sprintf("there is no active RDMA port on the machine of %s", fault.Ranks(without)))
	default:
		n.wantsVerbs = true
	}
	return nil
}

func (c *Comm) findPorts() (err error) {
	if c.network.ports == nil {
		c.network.ports, err = verbs.Find(c.settings.Iface)
	}
	return err
}

func (c *Comm) hasRDMA(rank int) bool { return c.job.Mesh.Peers[c.worldRanks[rank]].RDMA }

// needsNetwork reports whether these ranks, under some settings, would have any lane.
func (c *Comm) needsNetwork(settings *config.Config) bool {
	return c.localSize < c.Size() || c.Size() > 1 && (!settings.SHM || settings.UsesLinear())
}

// fallBack keeps the communicator on TCP, though some of its machines offer more.
func (c *Comm) fallBack(why string) {
	c.network.Choice, c.network.wantsVerbs = Choice{"tcp", why}, false
	if c.localRank == 0 {
		c.log.Info("nodes talk over TCP and not verbs, because " + why)
	}
}
