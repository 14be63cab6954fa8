package p2p

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

const (
	bellBytes         = 4 << 10
	controlBlockBytes = bellBytes + bounceBuffers*EagerBytes
)

// A controlBlock is the memory that an office shows to the ranks of its node: its bell, and then its board.
type controlBlock struct {
	memory      mmap.MMap
	file, event sys.FD
	buffers     [bounceBuffers]bounceBuffer
}

func (d *controlBlock) isOpen() bool { return d.memory != nil }

func bellOn(memory []byte, event sys.FD) wait.Bell {
	return wait.Bell{Word: &raw.As[atomic.Uint32](memory)[0], Event: event}
}

func bufferIn(memory []byte, index uint8) []byte {
	return memory[bellBytes+int(index)*EagerBytes:][:EagerBytes]
}

func (o *Endpoint) openControlBlock() (err error) {
	d := &o.block
	if d.event, err = sys.NewEvent(); err != nil {
		return err
	}
	if d.file, d.memory, err = newShared("hiercoll-desk", controlBlockBytes); err != nil {
		d.event.Close()
		return err
	}
	for i := range uint8(bounceBuffers) {
		d.buffers[i] = bounceBuffer{index: i, memory: bufferIn(d.memory, i)}
	}
	o.Waiter.Bell = bellOn(d.memory, d.event)
	o.setBell(o.Waiter.Bell)
	return nil
}

func (d *controlBlock) close() {
	if d.isOpen() {
		sys.CloseAll([]sys.FD{d.file, d.event})
		_ = d.memory.Unmap() // it fails only for what is not a mapping
	}
}

// newShared returns memory, and a descriptor with which another rank can map it.
func newShared(name string, bytes int) (sys.FD, mmap.MMap, error) {
	file, err := sys.NewMemfd(name, bytes)
	if err != nil {
		return sys.NoFD, nil, err
	}
	var memory mmap.MMap
	own, err := file.Dup()
	if err == nil {
		memory, err = shm.Map(context.Background(), own, bytes, 0, bytes)
	}
	if err != nil {
		file.Close()
		return sys.NoFD, nil, err
	}
	return file, memory, nil
}

// A pipe carries a link's bytes. Each rank of a local link makes the ring that it
// writes, and hands it over with its desk when it knocks.
type pipe struct {
	local    bool
	peer     int
	joinable int // the longest frame that is copied together, to be written in one piece

	transport inter.Transport

	out, in   *shm.RingEnd // nil until the peer has knocked
	peerBlock []byte
	mappings  []mmap.MMap // the first is the ring that this rank writes
	events    []sys.FD
}

func (o *Endpoint) openPipe(l *link) (err error) {
	l.peer, l.local = l.rank, o.NodeOf[l.rank] == o.NodeOf[o.Rank]
	if !l.local {
		var can transport.Capabilities
		if l.transport, can, err = o.Dial(o.provider, l.rank); err != nil {
			return err
		}
		l.joinable = can.JoinBytes
		o.Group.RequestConnect(l.rank, o.provider, nil)
		return nil
	}
	file, ring, err := newShared("hiercoll-ring", o.ringBytes)
	if err != nil {
		return err
	}
	if l.mappings = append(l.mappings, ring); l.rank == o.Rank {
		file.Close()
		l.out, l.in, l.peerBlock = shm.NewRingEnd(ring, o.Waiter.Bell), shm.NewRingEnd(ring, o.Waiter.Bell), o.block.memory
		return nil
	}
	fds := []sys.FD{file, sys.NoFD, sys.NoFD}
	if fds[1], err = o.block.file.Dup(); err == nil {
		fds[2], err = o.block.event.Dup()
	}
	if err != nil {
		sys.CloseAll(fds)
		return err
	}
	o.Group.RequestConnect(l.rank, o.provider, fds)
	return nil
}

// join completes a local pipe with the ring, desk and eventfd of the peer's knock.
func (p *pipe) join(fds []sys.FD) error {
	if len(fds) != 3 {
		sys.CloseAll(fds)
		return fmt.Errorf("rank %d passed %d descriptors, not 3", p.peer, len(fds))
	}
	p.events = fds[2:]
	for i, bytes := range []int{len(p.mappings[0]), controlBlockBytes} {
		memory, err := shm.Map(context.Background(), fds[i], bytes, 0, 0)
		if err != nil {
			sys.CloseAll(fds[i+1 : 2])
			return err
		}
		p.mappings = append(p.mappings, memory)
	}
	p.peerBlock = p.mappings[2]
	bell := bellOn(p.peerBlock, fds[2])
	p.out, p.in = shm.NewRingEnd(p.mappings[0], bell), shm.NewRingEnd(p.mappings[1], bell)
	return nil
}

// write returns how many bytes it took of head and then of body.
func (p *pipe) write(w *wait.Waiter, head, body []byte) (int, error) {
	switch {
	case p.out != nil:
		return p.out.Write(w, head, body), nil
	case p.local:
		return 0, nil
	case len(head) > 0:
		return p.transport.Send(w, p.peer, head)
	}
	return p.transport.Send(w, p.peer, body)
}

func (p *pipe) read(w *wait.Waiter, into []byte) (int, error) {
	switch {
	case p.in != nil:
		return p.in.Read(w, into), nil
	case p.local:
		return 0, nil
	}
	return p.transport.Recv(w, p.peer, into)
}

func (p *pipe) close() {
	if p.transport != nil {
		p.transport.Close()
	}
	for _, mapping := range p.mappings {
		_ = mapping.Unmap() // it fails only for what is not a mapping
	}
	sys.CloseAll(p.events)
}
