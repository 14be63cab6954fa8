package coll

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// collectiveTag is negative, unlike a program's tags, so a collective's messages match only each other.
const collectiveTag = -1

// An engine's working buffers. A method that runs other collectives as steps uses the outer two.
const (
	recvScratch = iota
	sendScratch
	outerRecvScratch
	outerSendScratch
	numScratch
)

// scratch returns one of the working buffers, aligned for any type.
func (e *Engine) scratch(which, bytes int) []byte {
	if cap(e.buffers[which]) < bytes {
		e.buffers[which] = raw.Bytes(make([]uint64, (bytes+7)/8))
	}
	return e.buffers[which][:bytes]
}

func blockOf(buffer []byte, index, block int) []byte { return buffer[index*block:][:block] }

// after is the rank so many places on. Ranks that each begin with their own successor do not all send to one at once.
func (e *Engine) after(distance int) int { return (e.rank + distance) % e.inputs.Size() }

// send and recv queue a message for flush, unless it is empty.
func (e *Engine) send(to int, data []byte)   { e.queue(true, to, data) }
func (e *Engine) recv(from int, data []byte) { e.queue(false, from, data) }

func (e *Engine) queue(sends bool, peer int, data []byte) {
	if len(data) > 0 {
		e.ops = append(e.ops, p2p.Op{Sends: sends, Peer: peer, Tag: collectiveTag, Type: kernel.Uint8, Data: data})
	}
}

// flush carries out the queued sends and receives, all at once.
func (e *Engine) flush() error {
	if len(e.ops) == 0 {
		return nil
	}
	err := e.comm.Transfer(e.ops)
	e.phases.Mark(trace.Messages, true)
	e.ops = slices.Delete(e.ops, 0, len(e.ops))
	return err
}

// CopyAmong copies data from the first of some ranks to the others, in messages. Only those ranks call it.
func (e *Engine) CopyAmong(ranks []int, data []byte) error {
	for _, rank := range ranks[1:] {
		switch e.rank {
		case ranks[0]:
			e.send(rank, data)
		case rank:
			e.recv(ranks[0], data)
		}
	}
	return e.flush()
}
