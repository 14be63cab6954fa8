package hier

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// dealerTag is no user's, so a collective's messages meet only each other.
const dealerTag = -1

// A dealer builds collectives from two things that exist: a round of another
// collective, and messages. Like the engine, it only counts if its meter is dry.
type dealer struct {
	layout *plan.Layout
	rank   int
	meter  *kernel.Meter
	round  func(s call.Signature, dst, src []byte) error
	swap   func(parts []p2p.Op) error

	parts []p2p.Op
	rooms [numRooms][]byte
}

// The dealer's working memory.
const (
	inRoom = iota
	outRoom
	callerIn // for the calls that are built on the dealer's
	callerOut
	numRooms
)

func (c *Comm) dealer() *dealer {
	if c.dealing == nil {
		c.dealing = &dealer{layout: c.levels.layout, rank: c.rank, meter: &c.meter, round: c.exchange,
			swap: func(parts []p2p.Op) error { return c.swap(c.monitor.ctx, parts...) }}
	}
	return c.dealing
}

// room returns working memory, aligned for any type.
func (d *dealer) room(which, bytes int) []byte {
	if cap(d.rooms[which]) < bytes {
		d.rooms[which] = raw.Bytes(make([]uint64, (bytes+7)/8))
	}
	return d.rooms[which][:bytes]
}

func (d *dealer) send(to int, data []byte) { d.add(true, to, data) }

func (d *dealer) recv(from int, data []byte) { d.add(false, from, data) }

func (d *dealer) add(sends bool, peer int, data []byte) {
	if len(data) > 0 {
		d.parts = append(d.parts, p2p.Op{Sends: sends, Peer: peer, Tag: dealerTag, Type: kernel.Uint8, Data: data})
	}
}

// flush carries out the sends and receives so far, all at once.
func (d *dealer) flush() (err error) {
	if len(d.parts) > 0 {
		err = d.swap(d.parts)
		d.parts = slices.Delete(d.parts, 0, len(d.parts))
	}
	return err
}

func (d *dealer) run(s call.Signature, dst, src []byte) error {
	if s.Kind.Reduces() {
		return d.scan(s, dst, src)
	}
	return d.deal(s, s.Kind, dst, src)
}

// A deal is a Gather, Scatter or Alltoall. Each giver has a block in its src for each
// getter, and each getter one in its dst for each giver. Either may be the root alone.
type deal struct {
	call.Signature
	block    int
	dst, src []byte
}

// index is a rank's place among the givers or getters, or -1.
func (s *deal) index(party call.Party, rank int) int {
	switch {
	case party == call.Owner:
		return rank
	case rank == int(s.Root):
		return 0
	}
	return -1
}

func (s *deal) giver(rank int) int  { return s.index(s.Kind.Senders(), rank) }
func (s *deal) getter(rank int) int { return s.index(s.Kind.Receivers(), rank) }

func blockOf(buffer []byte, index, block int) []byte { return buffer[index*block:][:block] }

// deal runs a deal, as part of the user's call of a kind.
func (d *dealer) deal(s call.Signature, kind call.Kind, dst, src []byte) error {
	deal := deal{s, int(s.Count) * s.Type.Size(), dst, src}
	if s.Kind != kind {
		deal.For = kind
	}
	if plan.Stages(s, d.layout) {
		return d.round(deal.Signature, dst, src)
	}
	way := plan.WayOf(s, d.layout)
	if way == plan.Carried {
		return d.carry(&deal, kind)
	}
	if err := d.round(deal.Signature, nil, nil); err != nil {
		return err
	}
	if way == plan.Combined {
		return d.combine(&deal)
	}
	return d.direct(&deal)
}

// carry gives all blocks to every getter, in one round. Each then picks its own.
func (d *dealer) carry(s *deal, kind call.Kind) error {
	carrier, size := s.Signature, d.layout.Size()
	switch carrier.Kind, carrier.For = call.Allgather, kind; s.Kind {
	case call.Gather:
		if s.getter(d.rank) == 0 {
			return d.round(carrier, s.dst, s.src)
		}
		own := d.room(outRoom, s.block) // a rank with no dst must not seem to have one in memory from Alloc
		d.meter.Copy(own, s.src)
		return d.round(carrier, nil, own)
	case call.Scatter:
		carrier.Kind, carrier.Count = call.Bcast, s.Count*int64(size)
		all, src := s.src, s.src
		if s.giver(d.rank) < 0 {
			all, src = d.room(inRoom, size*s.block), nil
		}
		err := d.round(carrier, all, src)
		if err == nil {
			d.meter.Copy(s.dst, blockOf(all, d.rank, s.block))
		}
		return err
	}
	carrier.Count *= int64(size)
	all := d.room(inRoom, size*size*s.block)
	err := d.round(carrier, all, s.src)
	for giver := 0; giver < size && err == nil; giver++ {
		d.meter.Copy(s.dst[giver*s.block:], blockOf(all, giver*size+d.rank, s.block))
	}
	return err
}

// direct sends each block straight to its getter. An Alltoall goes in laps, so that
// a rank whose dst is its src can set aside what it sends in bounded memory.
func (d *dealer) direct(s *deal) error {
	size, me, lap := d.layout.Size(), d.rank, s.block
	if s.Kind == call.Alltoall {
		lap = min(lap, plan.AlltoallLap(size))
	}
	inPlace := s.Kind == call.Alltoall && raw.Address(s.dst) == raw.Address(s.src)
	for at := 0; at < s.block; at += lap {
		length := min(lap, s.block-at)
		for distance := 1; distance < size; distance++ {
			if from := (me + size - distance) % size; s.getter(me) >= 0 && s.giver(from) >= 0 {
				d.recv(from, s.dst[s.giver(from)*s.block+at:][:length])
			}
			if to := (me + distance) % size; s.giver(me) >= 0 && s.getter(to) >= 0 {
				data := s.src[s.getter(to)*s.block+at:][:length]
				if inPlace {
					aside := blockOf(d.room(outRoom, (size-1)*lap), distance-1, length)
					d.meter.Copy(aside, data)
					data = aside
				}
				d.send(to, data)
			}
		}
		if err := d.flush(); err != nil {
			return err
		}
	}
	if s.giver(me) >= 0 && s.getter(me) >= 0 {
		d.meter.Copy(s.dst[s.giver(me)*s.block:], blockOf(s.src, s.getter(me), s.block))
	}
	return nil
}
