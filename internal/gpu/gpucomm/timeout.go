package gpucomm

import (
	"time"

	"github.com/hiercoll/hiercoll/internal/comm"
)

// SetTimeout takes the place of HIER_TIMEOUT on this rank.
func (c *Comm) SetTimeout(timeout time.Duration) {
	for _, host := range []*comm.Comm{c.world, c.domain.Comm, c.lane.Comm} {
		if host != nil {
			host.Failures().SetTimeout(timeout)
		}
	}
}
