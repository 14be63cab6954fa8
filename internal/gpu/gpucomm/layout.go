package gpucomm

import (
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// These sizes are reasoned, and not yet tuned on hardware.
const (
	// defaultChunk takes PCIe about 100 µs, which hides the few driver calls that a chunk costs.
	defaultChunk = 2 << 20
	// With HIER_CHUNK set, a GPU chunk is hostChunks times that size. The defaults have the same ratio.
	hostChunks = 4
	// stagingChunks is the collectives' part of the staging buffer, in chunks: two for each lane, with as many lanes as there can be.
	stagingChunks = 2 * config.MaxLeaders
	// messageChunks follow those, for the messages to the other ranks of the IPC domain.
	messageChunks = 8
)

// A layout says how the ranks work together. All ranks compute the same one.
//
// An IPC domain is ranks that map each other's GPU memory: a whole node, or one rank
// where IPC cannot work. Between domains, chunks are assigned round-robin to lanes.
// Lane j is a host communicator of the rank with local index j in each domain.
type layout struct {
	nodeOf                 []int
	domains                [][]int
	domainOf, localIndexOf []int // by rank
	widest, lanes          int
	chunkBytes             int
	whyNoIPC               map[int]string // by node: why each of its ranks is a domain of its own
	whyNotDirect           string         // why the lanes do not use GPUDirect RDMA
}

func newLayout(nodeOf []int, whyNoIPC map[int]string, settings *config.Values) *layout {
	l := &layout{nodeOf: nodeOf, whyNoIPC: whyNoIPC, chunkBytes: chunkBytes(nodeOf, settings), lanes: config.MaxLeaders}
	domainOn := map[int]int{}
	for rank, node := range nodeOf {
		domain, exists := domainOn[node]
		if !exists || whyNoIPC[node] != "" {
			domain = len(l.domains)
			domainOn[node], l.domains = domain, append(l.domains, nil)
		}
		l.domainOf, l.localIndexOf = append(l.domainOf, domain), append(l.localIndexOf, len(l.domains[domain]))
		l.domains[domain] = append(l.domains[domain], rank)
	}
	if settings.Leaders != config.Auto {
		l.lanes = settings.Leaders
	}
	for _, ranks := range l.domains {
		l.widest, l.lanes = max(l.widest, len(ranks)), min(l.lanes, len(ranks))
	}
	return l
}

// chunkBytes is at least enough for one gpukernel.Word of every block, with half floats
// widened to float32, however the nodes divide into IPC domains.
func chunkBytes(nodeOf []int, settings *config.Values) int {
	bytes, widest, ranks := defaultChunk, 0, map[int]int{}
	if settings.Chunk != config.Auto {
		bytes = hostChunks * settings.Chunk
	}
	for _, node := range nodeOf {
		ranks[node]++
		widest = max(widest, ranks[node])
	}
	return max(bytes, 2*gpukernel.Word*len(nodeOf)*min(widest, gpukernel.MaxBuffers)) &^ (gpukernel.Word - 1)
}

// forbidden says why a node of so many ranks must not try IPC, if it must not.
func forbidden(ranks int, settings *config.Values) string {
	switch {
	case ranks == 1:
		return ""
	case !settings.GPUIPC:
		return config.GPUIPC + " is off"
	case settings.Reproducible:
		return config.Reproducible + " is on, and only the host sums in its order"
	case ranks > gpukernel.MaxBuffers:
		return fmt.Sprintf("a node has %d ranks, and a kernel sums %d at most", ranks, gpukernel.MaxBuffers)
	}
	return ""
}

func nodesOf(c *comm.Comm) (nodeOf []int) {
	for _, member := range c.Path().Members {
		nodeOf = append(nodeOf, member.Node)
	}
	return nodeOf
}

func (l *layout) size() int         { return len(l.nodeOf) }
func (l *layout) distributed() bool { return len(l.domains) > 1 }

// hostOnly reports whether no GPU has anything to sum, so that the host does it all.
func (l *layout) hostOnly() bool { return l.distributed() && l.widest == 1 && !l.isDirect() }

func (l *layout) isDirect() bool { return l.distributed() && l.whyNotDirect == "" }

// A plan is how one call runs. Its numbers count elements of one block.
type plan struct {
	call.Signature
	blocks int
	// A piece of every block makes a chunk. A window of every block fills the staging buffer.
	piece, window int
	// gather makes an IPC domain's part of a chunk, and deliver makes outputs of the
	// finished chunk. On one domain, local does both at once.
	local, gather, deliver gpukernel.Fold
}

func (l *layout) planFor(s call.Signature) plan {
	p := plan{Signature: s, blocks: s.Kind.Blocks(l.size())}
	wire, divisor := s.Type, 0
	if s.Kind.Reduces() && !l.hostOnly() {
		if s.Type.IsHalf() && s.Op.Rounds() {
			wire = kernel.Float32 // so that the result is rounded once
		}
		if s.Op == kernel.Avg {
			divisor = l.size()
		}
	}
	p.local = gpukernel.Fold{Op: s.Op, In: s.Type, Out: s.Type, Divisor: divisor}
	p.gather = gpukernel.Fold{Op: s.Op, In: s.Type, Out: wire}
	p.deliver = gpukernel.Fold{Op: s.Op, In: wire, Out: s.Type, Divisor: divisor}

	// A window ends where a round of lanes does. So the chunks are the same whether or not an IPC domain stages.
	p.piece = roundDown(l.chunkBytes/(l.wireBlocks(s.Kind)*wire.Size()), s.Type.Count(gpukernel.Word))
	p.window = roundDown(stagingChunks*l.chunkBytes/(p.blocks*s.Type.Size()), p.piece*l.lanes)
	return p
}

func roundDown(n, multiple int) int { return n - n%multiple }

// wireBlocks is the number of blocks in a chunk. Small domains leave gaps, so that all have equal parts.
func (l *layout) wireBlocks(kind call.Kind) int { return kind.Blocks(len(l.domains) * l.widest) }

// wireBlock is where a block of the caller's vector lies in a chunk.
func (l *layout) wireBlock(p *plan, block int) int {
	if p.blocks == 1 {
		return 0
	}
	return l.domainOf[block]*l.widest + l.localIndexOf[block]
}

// laneCall is the call that takes a chunk of count elements a block across its lane.
func (l *layout) laneCall(p *plan, count int) call.Signature {
	s := p.Signature
	s.Type, s.Count = p.gather.Out, int64(count*s.Kind.Blocks(l.widest))
	if s.Kind.Rooted() {
		s.Root = int16(l.domainOf[s.Root])
	}
	if p.deliver.Divisor > 0 {
		s.Op = kernel.Sum
	}
	return s
}

// share is the part of a window that a rank combines, on one domain: that of its
// own block, or else a slice of the only one.
func (p *plan) share(rank, ranks, start, end int) (block, from, to int) {
	if p.blocks > 1 {
		return rank, start, end
	}
	slice := roundUp((end-start+ranks-1)/ranks, p.Type.Count(gpukernel.Word))
	return 0, min(end, start+rank*slice), min(end, start+(rank+1)*slice)
}

// sends reports whether a rank's input holds a block.
func (p *plan) sends(rank, block int) bool { return p.isOf(p.Kind.Senders(), rank, block) }

// receives reports whether a rank's output is written in a block.
func (p *plan) receives(rank, block int) bool {
	return p.isOf(p.Kind.Receivers(), rank, block) && (p.Kind != call.Bcast || rank != int(p.Root))
}

func (p *plan) isOf(party call.Party, rank, block int) bool {
	return party == call.Everyone || party == call.Root && rank == int(p.Root) || party == call.Owner && rank == block
}

func (l *layout) ranksOfLane(index int) []int {
	ranks := make([]int, len(l.domains))
	for i, domain := range l.domains {
		ranks[i] = domain[index]
	}
	return ranks
}
