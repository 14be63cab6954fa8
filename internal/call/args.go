package call

import (
	"errors"
	"fmt"
	"strings"

	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

const (
	// MaxBytes bounds a buffer: it is the most that a process can address.
	MaxBytes = 1 << 47
	// MaxElementBytes bounds an element of AllreduceFunc.
	MaxElementBytes = 64 << 10
)

// Args are one rank's arguments of a collective. Those that its kind lacks are ignored.
type Args struct {
	Kind   Kind
	Type   kernel.Type
	Op     kernel.Op
	Folded ElementSize // see Signature
	Root   int
	// Dst and Src are the buffers. Bcast has the same one twice.
	Dst, Src []byte
	// DstCounts and SrcCounts divide a buffer that has a block for each rank, where the counts vary.
	DstCounts, SrcCounts []int
	// UserOp is AllreduceFunc's operation.
	UserOp *UserOperation
}

// Args returns the arguments that make the call of s on two buffers.
func (s Signature) Args(dst, src []byte) *Args {
	return &Args{Kind: s.Kind, Type: s.Type, Op: s.Op, Folded: s.Folded, Root: int(s.Root), Dst: dst, Src: src}
}

// Signature returns what the ranks must agree on, given the bytes in the two buffers.
// Where the counts vary, its Count is zero.
func (a *Args) Signature(size, dstBytes, srcBytes int) (Signature, error) {
	k := &kinds[a.Kind]
	s := Signature{Kind: a.Kind, Type: a.Type, Folded: a.Folded}
	if k.senders == Everyone {
		s.Op = a.Op
	}
	if k.senders == Root || k.receivers == Root {
		if a.Root < 0 || a.Root >= size {
			return s, BadRoot(a.Root, size)
		}
		s.Root = int16(a.Root)
	}
	switch {
	case k.class == NoData:
		s.Type = 0
	case k.class == Varying:
	case k.receivers != Owner:
		s.Count = int64(a.Type.Count(srcBytes))
	case k.senders != Owner:
		s.Count = int64(a.Type.Count(dstBytes))
	case a.Type.Count(srcBytes)%size != 0:
		return s, fmt.Errorf("src has %d elements: on %d ranks, it must have a multiple of %[2]d", a.Type.Count(srcBytes), size)
	default:
		s.Count = int64(a.Type.Count(srcBytes) / size)
	}
	return s, nil
}

// CheckOp says what is wrong with the call's operation.
func (s Signature) CheckOp() error {
	if s.Op >= kernel.NumOps {
		return fmt.Errorf("%v is not an operation: use one of %s", s.Op, strings.Join(kernel.OpNames(), ", "))
	}
	return s.Op.Check(s.Type)
}

// BadRoot is the error of a root that is not among size ranks.
func BadRoot(root, size int) error {
	return fmt.Errorf("root %d is not a rank of this communicator: use 0 to %d", root, size-1)
}

// CheckCount says what is wrong with asking for so many elements, so many times.
func CheckCount(count int, t kernel.Type, times int) error {
	if count < 0 || int64(count) > MaxBytes/int64(t.Size())/int64(times) {
		return fmt.Errorf("%d is not a usable number of %v elements: use 0 or more, and no more than memory holds", count, t)
	}
	return nil
}

// An Extent is where a buffer lies, on the host or on a GPU.
type Extent struct {
	Address uintptr
	Bytes   int
}

// ExtentOf returns where a slice lies.
func ExtentOf(b []byte) Extent { return Extent{raw.Address(b), len(b)} }

// Overlaps reports whether two buffers share a byte.
func (e Extent) Overlaps(other Extent) bool {
	offset := int(other.Address - e.Address)
	return offset < e.Bytes && offset > -other.Bytes && e.Bytes > 0 && other.Bytes > 0
}

// ErrOverlap is the error of a call that cannot work in place.
var ErrOverlap = errors.New("dst and src overlap: pass two slices that are apart")

// CheckBuffers says what is wrong with a rank's buffers, in a collective with equal counts.
func (s *Signature) CheckBuffers(rank, size int, dst, src Extent) error {
	senders, receivers := s.Kind.Senders(), s.Kind.Receivers()
	if senders == Nobody || !s.Includes(senders, rank) || !s.Includes(receivers, rank) {
		return nil // the rank uses one buffer at most, and the count is that one's
	}
	long, short, longName, blocks := dst, src, "dst", 1
	if senders == Owner && receivers != Owner {
		blocks = size
	} else if receivers == Owner && senders != Owner {
		long, short, longName, blocks = src, dst, "src", size
	}
	switch {
	case long.Bytes != blocks*short.Bytes:
		element, fix := s.Type.Size(), fmt.Sprintf("on %d ranks, %s must have %d", size, longName, int64(size)*s.Count)
		if blocks == 1 {
			fix = "give them the same length"
		}
		if s.Kind == AllreduceFunc {
			element = s.Folded.Bytes()
		}
		return fmt.Errorf("dst has %d elements and src has %d: %s", dst.Bytes/element, src.Bytes/element, fix)
	case blocks == 1 && long.Address != short.Address && long.Overlaps(short):
		return errors.New("dst and src overlap: pass the same slice twice, or two that are apart")
	case blocks > 1 && short.Address != long.Address+uintptr(rank*short.Bytes) && long.Overlaps(short):
		return fmt.Errorf("dst and src overlap: the short slice must be apart from the long one, or be its elements [%d:%d]",
			int64(rank)*s.Count, int64(rank+1)*s.Count)
	}
	return nil
}

// InUse returns a rank's buffers, with nil for one that the call does not use there.
func (s *Signature) InUse(rank int, dst, src []byte) ([]byte, []byte) {
	if s.Count == 0 || !s.Includes(s.Kind.Receivers(), rank) {
		dst = nil
	}
	if s.Count == 0 || !s.Includes(s.Kind.Senders(), rank) {
		src = nil
	}
	return dst, src
}

// SharedCounts returns the counts of a kind that SharesCounts, and otherwise nil.
func (a *Args) SharedCounts() []int {
	switch {
	case !a.Kind.SharesCounts():
		return nil
	case a.Kind.Reduces():
		return a.SrcCounts
	}
	return a.DstCounts
}

// Blocks checks a rank's buffers in a collective with varying counts. It fills in, by
// rank, the part of Src that goes to that rank and the part of Dst that comes from it.
func (a *Args) Blocks(rank int, sends, receives [][]byte) error {
	senders, receivers := a.Kind.Senders(), a.Kind.Receivers()
	if senders == Owner && receivers == Owner && ExtentOf(a.Dst).Overlaps(ExtentOf(a.Src)) {
		return ErrOverlap
	}
	if err := a.divide(receives, senders, receivers, rank, "dst", a.Dst, a.DstCounts, a.Src); err != nil {
		return err
	}
	return a.divide(sends, receivers, senders, rank, "src", a.Src, a.SrcCounts, a.Dst)
}

// divide fills in the part of buffer that each of peers has to do with. Only the ranks
// among holders have that buffer. The call's other buffer may be the rank's own block of it.
func (a *Args) divide(blocks [][]byte, peers, holders Party, rank int, name string, buffer []byte, counts []int, other []byte) error {
	clear(blocks)
	if holders == Root && rank != a.Root {
		return nil
	}
	if peers != Owner {
		for peer := range blocks {
			if peers == Everyone || peer == a.Root {
				blocks[peer] = buffer
			}
		}
		return nil
	}
	if len(counts) != len(blocks) {
		return fmt.Errorf("there are %d counts for %s: give one for each of the %d ranks", len(counts), name, len(blocks))
	}
	rest, elements := buffer, a.Type.Count(len(buffer))
	for peer, count := range counts {
		if count < 0 {
			return phrase.Errorf("the count for rank %d is %d: use 0 or more", phrase.Rank(peer), count)
		} else if count > a.Type.Count(len(rest)) {
			return fmt.Errorf("%s has %d elements, and its counts add up to more: make them equal", name, elements)
		}
		blocks[peer], rest = rest[:count*a.Type.Size()], rest[count*a.Type.Size():]
	}
	if len(rest) > 0 {
		return fmt.Errorf("%s has %d elements, and its counts add up to %d: make them equal", name, elements, elements-a.Type.Count(len(rest)))
	}
	if ExtentOf(buffer).Overlaps(ExtentOf(other)) && raw.Address(other) != raw.Address(blocks[rank]) {
		start := 0
		for _, count := range counts[:rank] {
			start += count
		}
		return fmt.Errorf("dst and src overlap: the short slice must be apart from %s, or be its elements [%d:%d]", name, start, start+counts[rank])
	}
	return nil
}
