package hier

import (
	"reflect"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/hooks"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

func init() {
	hooks.Of = func(comm any) hooks.Comm { return comm.(*Comm).hooks() }
	hooks.TypeOf = func(t reflect.Type) kernel.Type {
		switch t {
		case reflect.TypeFor[Float16]():
			return kernel.Float16
		case reflect.TypeFor[BFloat16]():
			return kernel.BFloat16
		}
		return typesByKind[t.Kind()]
	}
}

func (c *Comm) hooks() hooks.Comm {
	h := hooks.Comm{
		Settings: c.settings, Log: c.log, Fault: c.group.Fault,
		Fail: func(f *fault.Fault) { c.group.Publish(f.At(c.group.Started.Load() + 1)) },
	}
	for _, member := range c.members {
		h.NodeOf = append(h.NodeOf, member.Node)
	}
	return h
}
