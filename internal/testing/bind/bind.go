// Package bind makes the call that a signature describes, for benchmarks and tests that go through every kind.
package bind

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

// front gives errors as package hier would.
var front = &fault.Front{Name: "hier", WithRank: func(rank int, err error) error { return &hier.RankError{Rank: rank, Err: err} }}

// Call returns a function that makes the call of a signature, and does nothing else that could be timed.
// The signature's Count is ignored. Bcast and Multicast work on dst.
func Call(ctx context.Context, on *hier.Comm, s call.Signature, dst, src []byte) func() error {
	c := (*comm.Comm)(on)
	if s.Kind == call.Bcast {
		src = dst
	}
	if args := s.Args(dst, src); !s.Kind.Is(call.Pattern) {
		return func() error { return front.Error(c.Run(ctx, args)) }
	}
	from, to := s.Neighbours(c.Rank(), c.Size())
	send, recv := p2p.Op{Sends: true, Peer: from, Type: s.Type, Data: src}, p2p.Op{Peer: from, Type: s.Type, Data: dst}
	sends, recvs := []p2p.Op{send}, []p2p.Op{recv}
	first, second := func() error { return front.Error(c.Message(ctx, call.Send, 0, sends...)) }, func() error { return front.Error(c.Message(ctx, call.Recv, 0, recvs...)) }
	switch {
	case from < 0:
		ops := p2p.SendToAll(s.Type, dst, to)
		return func() error { return front.Error(c.Message(ctx, call.Multicast, 0, ops...)) }
	case to == nil:
		return second
	case s.Kind == call.SendRecv || from == c.Rank():
		send.Peer = to[0]
		return func() error { return front.Error(c.Message(ctx, call.SendRecv, 0, send, recv)) }
	case from < c.Rank():
		first, second = second, first
	}
	return func() error {
		if err := first(); err != nil {
			return err
		}
		return second()
	}
}
