// Package hooks lets the module's other communicators see what a hier.Comm does not export.
package hooks

import (
	"reflect"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// A Comm is the inside of a hier.Comm. Its functions may be called from any goroutine.
type Comm struct {
	Settings *config.Config
	Log      *zap.Logger
	NodeOf   []int // by rank

	// Fail breaks the communicator on every rank, from this rank's next call on.
	Fail func(*fault.Fault)
	// Fault is what has broken the communicator or will, if anything.
	Fault func() *fault.Fault
}

// Package hier sets these.
var (
	// Of returns the inside of a *hier.Comm.
	Of func(comm any) Comm
	// TypeOf names a hier.Number.
	TypeOf func(reflect.Type) kernel.Type
)
