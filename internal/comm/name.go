package comm

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"
)

// maxName bounds a communicator's name, in bytes.
const maxName = 128

// A naming holds a communicator's name. The name is the same on all ranks unless the program calls SetName.
type naming struct {
	given atomic.Pointer[string]
	// lineage is "world" for the world, "world.2" for its second child, and so on.
	lineage  string
	children int
}

// Name is what the status and the trace call the communicator.
func (c *Comm) Name() string {
	if c.Size() == 0 {
		return ""
	}
	return cmp.Or(*cmp.Or(c.naming.given.Load(), new(string)), c.naming.lineage)
}

// SetName renames the communicator on this rank only. An empty name restores the default. Any goroutine may call it.
func (c *Comm) SetName(name string) {
	if c.Size() > 0 {
		name = strings.ToValidUTF8(name[:min(len(name), maxName)], "")
		c.naming.given.Store(&name)
		c.observer.phases.Rename(c.Name())
	}
}

// nextChild returns the lineage of the communicator that the call in progress makes.
func (n *naming) nextChild() string {
	n.children++
	lineage := fmt.Sprint(n.lineage, ".", n.children)
	if excess := len(lineage) - maxName; excess > 0 {
		return "..." + lineage[excess+3:]
	}
	return lineage
}
