package comm

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"
)

// maxName bounds a communicator's name, in bytes.
const maxName = 128

// A naming is what a communicator is called. Unless the program says otherwise, that is the same on all its ranks.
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

// SetName changes that on this rank. An empty name restores the first. Any goroutine may call it.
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
