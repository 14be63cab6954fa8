package gpuipc

import (
	"reflect"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/gpu/gpucomm"
)

// Core is the communicator under c.
func (c *Comm) Core() *gpucomm.Comm { return c.core() }

// HostStats are the counters of one of the host communicators under c, by the path of its field: "world", or "lane", "Comm".
func (c *Comm) HostStats(path ...string) comm.Stats {
	field := reflect.ValueOf(c.core()).Elem()
	for _, name := range path {
		field = field.FieldByName(name)
	}
	return (*comm.Comm)(field.UnsafePointer()).Stats()
}
