package gpuipc

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/gpucall"
)

// Core is the communicator under c.
func (c *Comm) Core() *gpucall.Comm { return c.core() }

// Run makes any call that the core has.
func (c *Comm) Run(ctx context.Context, k gpucall.Collective) error {
	return front.Error(c.core().Run(ctx, k))
}
