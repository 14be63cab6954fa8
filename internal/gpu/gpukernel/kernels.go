// Package gpukernel queues the kernels of kernels.cu on a GPU. It embeds them as
// PTX, which the driver compiles, so that users need no toolkit.
package gpukernel

//go:generate ../../../scripts/build-ptx

import (
	_ "embed"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"structs"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

//go:embed kernels.ptx
var ptx string

const (
	// MaxBuffers is the most sources, or destinations, of one kernel.
	MaxBuffers = plan.MaxEnds
	// MinCapability is the oldest major compute capability that the PTX suits.
	MinCapability = 7
	// Word is the size and the alignment of the kernels' wide loads and stores.
	Word = plan.Word

	// The grid fills half of a multiprocessor's threads at most, so the program's own
	// kernels can run beside it. On an H100 it copies at 95% of the driver's rate.
	threadsPerBlock         = 256
	blocksPerMultiprocessor = 4
	// pcieBlocks fill the link to the host. More would only keep multiprocessors waiting.
	pcieBlocks = 32
)

// Kernels are the kernels in one context, which must be current for every call.
type Kernels struct {
	driver    cuda.Driver
	maxBlocks int
	functions map[string]cuda.Function
}

// Load has the driver compile the kernels for a device.
func Load(driver cuda.Driver, device cuda.Device) (*Kernels, error) {
	module, err := driver.LoadModule(ptx)
	if err != nil {
		return nil, err
	}
	k := &Kernels{driver, blocksPerMultiprocessor * max(1, device.Multiprocessors), map[string]cuda.Function{}}
	// A driver may load each kernel only when it is asked for, and wait for the GPU to do so.
	for _, entry := range regexp.MustCompile(`\.entry (\w+)`).FindAllStringSubmatch(ptx, -1) {
		if k.functions[entry[1]], err = driver.Function(module, entry[1]); err != nil {
			return nil, err
		}
	}
	return k, nil
}

// A Buffer is rows of elements, whose starts lie Stride bytes apart.
type Buffer struct {
	Start  cuda.Ptr
	Stride int
}

// A Combination folds Srcs, in order, into each of Dsts, with the bits that package kernel gives. A lone
// source that needs no arithmetic is copied, and may then be of any type. A destination may be one of the sources.
type Combination struct {
	Dsts, Srcs    []Buffer
	Rows, Columns int
	Op            kernel.Op
	In, Out       kernel.Type
	Divisor       int  // 0 or 1 for none
	IsOnHost      bool // some buffer is pinned memory
}

// combination is the struct Combination of kernels.cu.
type combination struct {
	_                             structs.HostLayout
	srcs, dsts                    [MaxBuffers]cuda.Ptr
	srcStrides, dstStrides        [MaxBuffers]int64
	count, head, groups           uint64
	verdict                       cuda.Ptr
	numSrcs, numDsts, op, divisor uint32
}

// Combine queues a Combination, which does nothing unless the verdict at a device address is then 0.
func (k *Kernels) Combine(c Combination, verdict cuda.Ptr, s cuda.Stream) error {
	count, in, out := c.Columns, c.In.Size(), c.Out.Size()
	name := "combine_" + c.In.String() + "_" + c.Out.String()
	if len(c.Srcs) == 1 && c.In == c.Out && c.Divisor <= 1 {
		if len(c.Dsts) == 1 && c.Dsts[0].Start == c.Srcs[0].Start {
			return nil
		}
		unit := Alignment(c.In)
		name, count, in, out = "spread_"+strconv.Itoa(unit), count*in/unit, unit, unit
	}
	p := []combination{{count: uint64(count), verdict: verdict,
		numSrcs: uint32(len(c.Srcs)), numDsts: uint32(len(c.Dsts)), op: uint32(c.Op), divisor: uint32(c.Divisor)}}
	for i, b := range c.Srcs {
		p[0].srcs[i], p[0].srcStrides[i] = b.Start, int64(b.Stride)
	}
	for i, b := range c.Dsts {
		p[0].dsts[i], p[0].dstStrides[i] = b.Start, int64(b.Stride)
	}

	perGroup, work := Word/min(in, out), count
	for head := range min(perGroup, count) {
		if aligned(c.Srcs, c.Rows, head*in) && aligned(c.Dsts, c.Rows, head*out) {
			groups := (count - head) / perGroup
			p[0].head, p[0].groups, work = uint64(head), uint64(groups), max(groups, count-groups*perGroup)
			break
		}
	}
	if c.IsOnHost {
		work = min(work, max(1, pcieBlocks/c.Rows)*threadsPerBlock)
	}
	return k.launch(name, work, c.Rows, raw.Bytes(p), s)
}

// A Verdict is where the host tells of the gates that it has abandoned: see the struct Ruling of kernels.cu.
type Verdict struct{ OnHost, OnDevice cuda.Ptr }

type ruling struct {
	_ structs.HostLayout
	Verdict
	gate  uint64
	dst   cuda.Ptr
	bytes uint64
}

// Fetch queues the copy of the verdict on a gate to the device.
func (k *Kernels) Fetch(v Verdict, gate uint64, s cuda.Stream) error {
	return k.launch("verdict_fetch", 1, 1, raw.Bytes([]ruling{{Verdict: v, gate: gate}}), s)
}

// Poison queues a kernel that sets all bits of dst, if the verdict on the device says so of the call that began with a gate.
func (k *Kernels) Poison(v Verdict, firstGate uint64, dst cuda.Ptr, bytes int, s cuda.Stream) error {
	p := []ruling{{Verdict: v, gate: firstGate, dst: dst, bytes: uint64(bytes)}}
	return k.launch("verdict_poison", min(bytes, pcieBlocks*threadsPerBlock), 1, raw.Bytes(p), s)
}

// Alignment is what the address of an element must be a multiple of.
func Alignment(t kernel.Type) int {
	if t.IsComplex() {
		return t.Size() / 2
	}
	return t.Size()
}

func aligned(buffers []Buffer, rows, offset int) bool {
	return !slices.ContainsFunc(buffers, func(b Buffer) bool { return b.Start.Plus(offset)%Word != 0 || rows > 1 && b.Stride%Word != 0 })
}

// Blocks are equal runs of bytes that lie spread out in memory.
type Blocks struct {
	Count, Bytes int
	// Block i starts Stride bytes times i into the memory, or times element i of
	// Starts, a table of uint64 on the device.
	Stride int
	Starts cuda.Ptr
}

// packing is the struct Packing of kernels.cu.
type packing struct {
	_                             structs.HostLayout
	packed, spread, starts        cuda.Ptr
	stride, units, length, unpack uint64
}

// Pack copies the blocks of spread to packed, one after another; or, with unpack, back.
func (k *Kernels) Pack(packed, spread cuda.Ptr, b Blocks, unpack bool, s cuda.Stream) error {
	if b.Count == 0 || b.Bytes == 0 {
		return nil
	}
	// The widest unit that divides everything is the lowest bit set in any of them.
	all := int(packed|spread) | b.Bytes | b.Stride | Word
	unit := all & -all
	length := b.Bytes / unit
	p := []packing{{packed: packed, spread: spread, starts: b.Starts, stride: uint64(b.Stride), units: uint64(b.Count * length), length: uint64(length)}}
	if unpack {
		p[0].unpack = 1
	}
	return k.launch(fmt.Sprint("pack_", unit), b.Count*length, 1, raw.Bytes(p), s)
}

func (k *Kernels) launch(name string, work, rows int, parameter []byte, s cuda.Stream) error {
	function, exists := k.functions[name]
	if !exists {
		return fmt.Errorf("there is no kernel %s", name)
	}
	blocks := max(1, min(k.maxBlocks/rows, (work+threadsPerBlock-1)/threadsPerBlock))
	return k.driver.Launch(function, blocks, rows, min(work, threadsPerBlock), parameter, s)
}
