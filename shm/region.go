package shm

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A region is the memory of one Alloc: a part for each rank of a node, all of it
// mapped by each of them.
type region struct {
	id      uint64 // random, and the same on those ranks; 0 if the memory is private
	mapping []byte
	own     []byte
	unmap   func() error // nil if there is nothing to undo

	// private can replace own, to shut out a stopped peer. Calls then treat own as ordinary memory.
	private  *sys.CopyOnWrite
	unshared atomic.Bool
}

// regions holds this process's regions in order of address. Readers take no
// lock: a writer replaces the whole list.
var regions struct {
	writing sync.Mutex
	sorted  atomic.Pointer[[]*region]
}

// A location says where a rank's buffers lie, in terms that its peers can follow.
type location struct{ src, dst place }

type place struct {
	region uint64 // 0 for ordinary memory
	offset uint64
}

// PartBytes rounds a length up to whole pages, on any machine.
func PartBytes(bytes int) int { return roundUp(bytes, pageBytes) }

// Register makes own, which is not empty, known as memory from Alloc. It lies in
// mapping, which the node's ranks know as id, or which is private if id is 0.
func Register(id uint64, mapping, own []byte, unmap func() error) {
	register(&region{id: id, mapping: mapping, own: own, unmap: unmap})
}

// Register is the function Register for a mapping that other processes write to. It takes over private.
func (n *Node) Register(id uint64, mapping mmap.MMap, own []byte, private *sys.CopyOnWrite) {
	register(&region{id: id, mapping: mapping, own: own, unmap: func() error { return Unmap(mapping) }, private: private})
}

func register(r *region) {
	regions.writing.Lock()
	defer regions.writing.Unlock()
	sorted, index := search(r.own)
	sorted = slices.Concat(sorted[:index], []*region{r}, sorted[index:])
	regions.sorted.Store(&sorted)
}

// Release undoes the Register of the memory that starts where buffer does, and unmaps it.
func Release(buffer []byte) (found bool, err error) {
	regions.writing.Lock()
	defer regions.writing.Unlock()
	sorted, index := search(buffer)
	if index == 0 || raw.Address(sorted[index-1].own) != raw.Address(buffer) {
		return false, nil
	}
	rest := slices.Concat(sorted[:index-1], sorted[index:])
	regions.sorted.Store(&rest)
	sorted[index-1].private.Unmap()
	if unmap := sorted[index-1].unmap; unmap != nil {
		err = unmap()
	}
	return true, err
}

// search returns the regions, and how many start at or before buffer.
func search(buffer []byte) (sorted []*region, index int) {
	if list := regions.sorted.Load(); list != nil {
		sorted = *list
	}
	index, _ = slices.BinarySearchFunc(sorted, raw.Address(buffer), func(r *region, address uintptr) int {
		if raw.Address(r.own) <= address {
			return -1
		}
		return 1
	})
	return sorted, index
}

// unshare moves buffer, which lies in r, to pages that no other process can write to.
func (r *region) unshare(buffer []byte) error {
	if r == nil || r.private == nil || len(buffer) == 0 {
		return nil
	}
	regions.writing.Lock()
	defer regions.writing.Unlock()
	r.unshared.Store(true)
	return r.private.Replace(r.own, buffer)
}

// find returns the shared region that holds buffer, if one does.
func find(buffer []byte) (*region, place) {
	sorted, index := search(buffer)
	if index == 0 {
		return nil, place{}
	}
	r := sorted[index-1]
	if r.id == 0 || r.unshared.Load() || raw.Address(buffer)-raw.Address(r.own)+uintptr(len(buffer)) > uintptr(len(r.own)) {
		return nil, place{}
	}
	return r, place{r.id, uint64(raw.Address(buffer) - raw.Address(r.mapping))}
}
