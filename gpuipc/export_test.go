package gpuipc

import "github.com/hiercoll/hiercoll/internal/gpu/gpucomm"

// Core is the communicator under c.
func (c *Comm) Core() *gpucomm.Comm { return c.core() }
