package gpu

import (
	"cmp"
	"crypto/rand"
	"path/filepath"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/topo"
)

// granule is the size of the blocks in which the driver shares memory. A smaller
// allocation would expose its neighbours.
const granule = 2 << 20

func wholeGranules(bytes int) int { return (bytes + granule - 1) / granule * granule }

// The areas of a staging buffer. Other ranks only write there.
const (
	stagedInputs = iota
	stagedOutputs
	stagedPieces
	numAreas
)

// peers is what the ranks of a node map of each other.
type peers struct {
	byRank  map[int]*peer
	own     *peer
	isReady bool // it has passed the trial
	// mappers is a file that each of the ranks holds while it may map any other's memory. The driver forbids
	// freeing that until then, and the kernel lets go for a rank that dies.
	mappers sys.FD
}

// A peer is one rank's exports, at their addresses in this process.
type peer struct {
	index   int // in the node
	staging cuda.Ptr
	regions map[uint64]cuda.Ptr // by registration
}

func (n *Node) stagingOf(rank, area int) cuda.Ptr {
	return n.peers.Load().byRank[rank].staging.Plus(area * n.room)
}

// Maps reports whether this rank has the staging buffer of a rank, itself included. It needs no Within.
func (n *Node) Maps(rank int) bool {
	p := n.peers.Load()
	return p != nil && p.isReady && p.byRank[rank] != nil
}

// An Identity tells the other ranks which GPU a rank has.
type Identity struct {
	Process, UUID string
	HostBridge    string // empty if it is not known
}

// process tells this process from any other, whatever their PID namespaces.
var process = rand.Text()

// Sysfs is a variable so that tests can describe another machine.
var Sysfs = "/sys"

// Identity needs no Within.
func (n *Node) Identity() Identity {
	path := append(topo.PCIPath(filepath.Join(Sysfs, "bus/pci/devices", n.PCI)), "")
	return Identity{process, n.UUID, path[0]}
}

// A Way is how a GPU reaches another.
type Way int

// The ways, from the worst. As in NCCL, GPUs read each other only over NVLink, and do not meet across host bridges.
const (
	AcrossHostBridges Way = iota
	OverPCIe
	AtFullSpeed
)

// WayTo needs no Within.
func (n *Node) WayTo(other Identity) Way {
	own, ordinal := n.Identity(), n.ordinalOf(other.UUID)
	switch {
	case own.UUID == other.UUID || ordinal >= 0 && n.Driver.HasNVLink(n.Ordinal, ordinal):
		return AtFullSpeed
	case ordinal >= 0 && own.HostBridge != other.HostBridge:
		return AcrossHostBridges
	}
	return OverPCIe
}

func (n *Node) ordinalOf(uuid string) int {
	visible, _ := n.Driver.Devices() // it worked a moment ago
	return slices.IndexFunc(visible, func(d cuda.Device) bool { return d.UUID == uuid })
}

// Export makes the staging buffer, for some ranks of which this is one. It takes over mappers, which they all have.
func (n *Node) Export(ranks []int, mappers sys.FD) (h cuda.Handle, err error) {
	p := &peers{byRank: map[int]*peer{}, mappers: mappers}
	for index, rank := range ranks {
		p.byRank[rank] = &peer{index: index, regions: map[uint64]cuda.Ptr{}}
	}
	p.own = p.byRank[n.rank]
	n.peers.Store(p)
	if p.own.staging, err = n.Driver.Alloc(wholeGranules(numAreas * n.room)); err == nil {
		h, err = n.Driver.ExportMemory(p.own.staging)
	}
	if err := cmp.Or(err, mappers.Hold()); err != nil {
		return h, phrase.Errorf("rank %d cannot export to other processes: %w", phrase.Rank(n.rank), err)
	}
	return h, nil
}

// Import maps the staging buffer of another rank.
func (n *Node) Import(rank int, other Identity, h cuda.Handle) (err error) {
	own, theirs := phrase.Rank(n.rank), phrase.Rank(rank)
	if other.Process == process {
		return phrase.Errorf("ranks %d and %d are in one process, which cannot open its own IPC handles", own, theirs)
	} else if n.peers.Load().byRank[rank].staging, err = n.Driver.ImportMemory(h); err == nil {
		return nil
	}
	advice := "different GPUs need peer access (see `hiercoll topo`), and containers need one /dev/shm and one IPC and PID namespace"
	if n.ordinalOf(other.UUID) < 0 {
		advice = "it does not see that rank's GPU" + visibility() + ": let every rank see all of the node's GPUs, and choose with PickDevice"
	}
	return phrase.Errorf("rank %d cannot open the IPC handles of rank %d: %w; %s", own, theirs, err, advice)
}

// UseIPC follows a trial that all ranks have passed.
func (n *Node) UseIPC() {
	if p := n.peers.Load(); p != nil {
		ready := *p
		ready.isReady = true
		n.peers.Store(&ready)
	}
}

// GiveUpIPC follows any other, once the kernels of the trial have ended. Each rank first unmaps, and then all free.
func (n *Node) GiveUpIPC(barrier func() error) error {
	p := n.peers.Load()
	if err := cmp.Or(p.unmap(n.Driver), barrier()); err != nil {
		return err
	}
	n.peers.Store(nil)
	return p.free(n.Driver)
}

// unmap closes this rank's imports, and tells the others.
func (p *peers) unmap(driver cuda.Driver) (err error) {
	if p == nil {
		return nil
	}
	for _, other := range p.byRank {
		if other != p.own && other.staging != 0 {
			err, other.staging = cmp.Or(err, driver.CloseImport(other.staging)), 0
			for _, base := range other.regions {
				err = cmp.Or(err, driver.CloseImport(base))
			}
		}
	}
	if err == nil {
		_, err = p.mappers.LetGo()
	}
	return err
}

// free waits until no rank maps another's memory, and frees the staging buffer.
func (p *peers) free(driver cuda.Driver) error {
	if p == nil {
		return nil
	}
	defer p.mappers.Close()
	for pause := 100 * time.Microsecond; ; pause = min(time.Second, pause+pause/8) {
		isHeld, err := p.mappers.LetGo()
		if err != nil || p.own.staging == 0 {
			return err
		} else if !isHeld {
			return driver.Free(p.own.staging)
		}
		time.Sleep(pause)
	}
}
