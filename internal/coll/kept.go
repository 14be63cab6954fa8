package coll

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// maxKeptPlans is more than the different calls in a solver's iteration, or in a step of training with buckets of a few sizes.
const maxKeptPlans = 32

// keptPlans are the plans of a rank's latest calls, since programs repeat those.
type keptPlans struct {
	all   []*keptPlan
	last  *keptPlan
	calls uint64
}

// A keptPlan is a plan, with what its arguments' check has found.
type keptPlan struct {
	key  planKey
	next *keptPlan // what followed it last time, which is tried first
	used uint64    // when, in calls

	usesDst, usesSrc bool
	inPlaceOffset    uintptr // from dst to src, in the one way that they may overlap
	Plan
}

// A planKey is the arguments that a plan was made for. Comparing them is faster than making their signature.
type planKey struct {
	kind                     call.Kind
	typ                      kernel.Type
	op                       kernel.Op
	folded                   call.ElementSize
	root, dstBytes, srcBytes int
}

func (k *planKey) matches(a *call.Args) bool {
	return k.srcBytes == len(a.Src) && k.dstBytes == len(a.Dst) && k.kind == a.Kind && k.typ == a.Type && k.op == a.Op && k.folded == a.Folded && k.root == a.Root
}

// find returns the plan for some arguments, or nil.
func (k *keptPlans) find(a *call.Args) *keptPlan {
	if k.last == nil {
		return nil
	}
	p := k.last.next
	if !p.key.matches(a) {
		at := slices.IndexFunc(k.all, func(p *keptPlan) bool { return p.key.matches(a) })
		if at < 0 {
			return nil
		}
		p = k.all[at]
		k.last.next = p
	}
	k.calls++
	k.last, p.used = p, k.calls
	return p
}

// add checks a call's arguments and plans it, in place of the plan that has gone unused for longest.
func (k *keptPlans) add(a *call.Args, rank int, in *Inputs) (*keptPlan, error) {
	s, err := a.Signature(in.Size(), len(a.Dst), len(a.Src))
	if err := cmp.Or(err, s.CheckOp()); err != nil {
		return nil, err
	}
	if err := s.CheckBuffers(rank, in.Size(), call.ExtentOf(a.Dst), call.ExtentOf(a.Src)); err != nil {
		return nil, err
	}
	if len(k.all) < maxKeptPlans {
		k.all = append(k.all, new(keptPlan))
	}
	p := slices.MinFunc(k.all, func(a, b *keptPlan) int { return cmp.Compare(a.used, b.used) })
	p.Choose(s, s, in)
	dst, src := s.InUse(rank, a.Dst, a.Src)
	p.usesDst, p.usesSrc, p.inPlaceOffset = dst != nil, src != nil, uintptr(s.InPlaceOffset(rank))
	p.key, p.next = planKey{a.Kind, a.Type, a.Op, a.Folded, a.Root, len(a.Dst), len(a.Src)}, p
	k.calls++
	k.last, p.used = p, k.calls
	return p, nil
}
