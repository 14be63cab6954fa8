package p2p

import (
	"context"
	"math/bits"
	"sync/atomic"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

const (
	bellBytes         = 4 << 10
	controlBlockBytes = bellBytes + bounceBuffers*EagerBytes

	// A rank's first rings have the size that shm finds fastest. Those past ringBudget are
	// small, so that a rank which writes to all of a large node does not hold a large ring for each.
	ringBudget = 4<<20 + 512<<10
	smallBulk  = 32 << 10
)

// ringCellBytes is the part of a ring's memory that comes before its bulk, whose size is a power of two.
var ringCellBytes = shm.RingBytes(1) - 1<<(bits.Len(uint(shm.RingBytes(1)))-1)

// wholeFile is the size that maps all of a memfd.
const wholeFile = -1

// A controlBlock is the memory that an Endpoint shares with the ranks of its node: its bell, and then its bounce buffers.
type controlBlock struct {
	memory      mmap.MMap
	file, event sys.FD
	buffers     [bounceBuffers]bounceBuffer
}

func (b *controlBlock) isOpen() bool { return b.memory != nil }

func bellOn(memory []byte, event sys.FD) wait.Bell {
	return wait.Bell{Word: &raw.As[atomic.Uint32](memory)[0], Event: event}
}

func bufferIn(memory []byte, index uint8) []byte {
	return memory[bellBytes+int(index)*EagerBytes:][:EagerBytes]
}

func (e *Endpoint) openControlBlock() (err error) {
	b := &e.block
	if b.event, err = sys.NewEvent(); err != nil {
		return err
	}
	if b.file, b.memory, err = newShared("hiercoll-control-block", controlBlockBytes, bellBytes); err != nil {
		b.event.Close()
		return err
	}
	for i := range uint8(bounceBuffers) {
		b.buffers[i] = bounceBuffer{index: i, memory: bufferIn(b.memory, i)}
	}
	e.Waiter.Bell = bellOn(b.memory, b.event)
	e.setBell(e.Waiter.Bell)
	return nil
}

func (b *controlBlock) close() {
	if b.isOpen() {
		sys.CloseAll([]sys.FD{b.file, b.event})
		_ = shm.Unmap(b.memory) // it fails only for what is not a mapping
	}
}

// newShared returns memory, and a descriptor with which another rank can map it. It reserves only the first bytes.
func newShared(name string, bytes, first int) (sys.FD, mmap.MMap, error) {
	if sys.Supported() != nil { // there is no other rank
		memory, err := shm.MapPrivate(bytes)
		return sys.NoFD, memory, err
	}
	file, err := sys.NewMemfd(name, bytes)
	if err != nil {
		return sys.NoFD, nil, err
	}
	var memory mmap.MMap
	own, err := file.Dup()
	if err == nil {
		memory, err = shm.Map(context.Background(), own, bytes, 0, first)
	}
	if err != nil {
		file.Close()
		return sys.NoFD, nil, err
	}
	return file, memory, nil
}

// A pipe carries a link's bytes. Each rank of a local link makes the ring that it
// writes, and hands it over with its control block in its connect request.
type pipe struct {
	local    bool
	peer     int
	joinable int // the longest frame that is copied together, to be written in one piece

	transport inter.Transport

	out, in   *shm.RingEnd // nil until the peer's connect request has come
	peerBlock []byte
	mappings  []mmap.MMap // the first is the ring that this rank writes
	events    []sys.FD

	unreserved    []byte // the end of the first mapping; see reserveRing
	reservedAhead int
}

func (e *Endpoint) openPipe(l *link) (err error) {
	l.peer, l.local = l.rank, e.NodeOf[l.rank] == e.NodeOf[e.Rank]
	if l.eagerBytes, l.window = EagerBytes, WindowBytes; !l.local {
		c, err := e.Dial(e.provider, l.rank)
		if err != nil {
			return err
		}
		l.transport, l.joinable = c.Transport, c.JoinBytes
		l.eagerBytes, l.window = EagerLimit(c.Link), windowFor(c.Link, c.Peers)
		e.Group.RequestConnect(l.rank, e.provider, nil)
		return nil
	}
	bytes := e.ringBytes
	if e.ringsMade+bytes > ringBudget {
		bytes = ringCellBytes + smallBulk
	}
	file, ring, err := newShared("hiercoll-ring", bytes, ringCellBytes)
	if err != nil {
		return err
	}
	e.ringsMade, l.mappings, l.unreserved = e.ringsMade+bytes, append(l.mappings, ring), ring[ringCellBytes:]
	if l.rank == e.Rank {
		file.Close()
		l.out, l.in, l.peerBlock = shm.NewRingEnd(ring, e.Waiter.Bell), shm.NewRingEnd(ring, e.Waiter.Bell), e.block.memory
		return nil
	}
	fds := []sys.FD{file, sys.NoFD, sys.NoFD}
	if fds[1], err = e.block.file.Dup(); err == nil {
		fds[2], err = e.block.event.Dup()
	}
	if err != nil {
		sys.CloseAll(fds)
		return err
	}
	e.Group.RequestConnect(l.rank, e.provider, fds)
	return nil
}

// reserveRing reserves the pages that a frame's body will reach in the ring, so that a link
// takes memory only as it is used. It reports whether the endpoint still works.
func (e *Endpoint) reserveRing(l *link, bodyBytes int) bool {
	if len(l.unreserved) == 0 || headerBytes+bodyBytes <= shm.InlineBytes {
		return true
	}
	l.reservedAhead -= bodyBytes + bodyBytes/8 + 2*shm.InlineBytes // the ring rounds each piece up
	if l.reservedAhead >= 0 {
		return true
	}
	more := min(len(l.unreserved), max(smallBulk, len(l.mappings[0])-len(l.unreserved))-l.reservedAhead) // doubling keeps the calls few
	if err := host.Reserve(context.Background(), l.unreserved[:more]); err != nil {
		e.fail(fault.From(err, e.Rank))
		return false
	}
	l.unreserved, l.reservedAhead = l.unreserved[more:], l.reservedAhead+more
	return true
}

// join completes a local pipe with the ring, control block and eventfd in the peer's connect request.
func (p *pipe) join(fds []sys.FD) error {
	if len(fds) != 3 {
		sys.CloseAll(fds)
		return phrase.Errorf("rank %d passed %d descriptors, not 3", phrase.Rank(p.peer), len(fds))
	}
	p.events = fds[2:]
	for i := range 2 {
		memory, err := shm.Map(context.Background(), fds[i], wholeFile, 0, 0)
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
