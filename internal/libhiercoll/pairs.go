//go:build linux && cgo

package main

import (
	"cmp"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A pair is one of the types of MINLOC and MAXLOC, which run as an AllreduceFunc.
type pair struct {
	size           call.ElementSize
	minLoc, maxLoc call.UserOperation
}

type located[V, I cmp.Ordered] struct {
	value V
	index I
}

func pairOf[V, I cmp.Ordered]() pair {
	operation := func(name string, better int) call.UserOperation {
		fold := func(result, next []byte) {
			best := raw.As[located[V, I]](result)
			for i, other := range raw.As[located[V, I]](next) {
				if order := cmp.Compare(other.value, best[i].value); order == better || order == 0 && other.index < best[i].index {
					best[i] = other
				}
			}
		}
		return call.UserOperation{Fold: fold, Element: call.NewElement(fmt.Sprintf("%s of %T at %T", name, *new(V), *new(I)))}
	}
	return pair{call.SizeOfElement(raw.SizeOf[located[V, I]]()), operation("MINLOC", -1), operation("MAXLOC", +1)}
}

// describe completes the arguments of a call whose Op is Min or Max.
func (p *pair) describe(a *call.Args) {
	if a.UserOp = &p.minLoc; a.Op == kernel.Max {
		a.UserOp = &p.maxLoc
	}
	a.Type, a.Op, a.Folded = kernel.Uint8, kernel.Sum, p.size
}
