package comm

import (
	"errors"
	"os"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// Cluster describes the communicator's ranks, for explaining a call.
func (c *Comm) Cluster() (*coll.Cluster, error) {
	if c.Size() == 0 {
		return nil, errors.New("the communicator is nil: get one from Init")
	}
	return &coll.Cluster{Members: c.members, Settings: &c.settings.Values, Transport: c.network.choice, Datagrams: c.network.datagrams, MulticastFailed: c.network.multicastFailed, Fallbacks: c.fallbacks()}, nil
}

// PredictCluster describes ranks in a layout such as "6x4" that each have a core. It reads the settings as Init does.
func PredictCluster(layout string, options *config.Options) (*coll.Cluster, error) {
	settings, settingsErr := config.Load(options.Given, os.Environ())
	nodeOf, layoutErr := plan.ParseSpec(layout)
	if err := errors.Join(options.Err, settingsErr, layoutErr); err != nil {
		return nil, err
	}
	c := &coll.Cluster{Settings: &settings.Values, Transport: PredictTransport(settings)}
	for rank, node := range nodeOf {
		c.Members = append(c.Members, plan.Member{Place: host.Unpinned, Node: node})
		if options.Places != nil {
			c.Members[rank].Place = options.Places[rank]
		}
	}
	return c, nil
}
