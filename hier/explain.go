package hier

import (
	"cmp"
	"errors"
	"os"
	"strings"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// A Call describes a collective call, for [Comm.Explain] and [Predict].
type Call struct {
	// Collective is allreduce, reduce, bcast, allgather, reducescatter, barrier, gather,
	// scatter, alltoall, scan or exscan. Or it is a pattern of messages: pingpong between the
	// two halves of the ranks, sendrecv in a ring, or multicast from the root to all others.
	Collective string `json:"collective"`
	// Count is the number of elements; where there is a block for each rank, in one block.
	Count int `json:"count"`
	// Type is the name of the element type, such as int64 or bfloat16. Empty means float32.
	Type string `json:"type"`
	Op   Op     `json:"op"`
	Root int    `json:"root"`
	// Alloc says that all ranks' buffers come from one call of [Alloc].
	Alloc bool `json:"alloc"`
}

// An Explanation says how a call runs, and why.
type Explanation struct {
	Call Call `json:"call"`

	Levels    Choice `json:"levels"`
	Method    Choice `json:"method"`    // inside a node: tiny, small, large or in-place
	Algorithm Choice `json:"algorithm"` // between nodes, or none
	Transport Choice `json:"transport"` // tcp, verbs or none
	Leaders   Choice `json:"leaders"`
	Root      Choice `json:"root"`

	Nodes []NodeRoles `json:"nodes"`
	// Ranks has the cost of the call to each rank.
	Ranks []Cost `json:"ranks"`
}

// A Choice is one decision, and its reason in words.
type Choice struct {
	Name string `json:"name"`
	Why  string `json:"why"`
}

// NodeRoles says what the ranks of a node do.
type NodeRoles struct {
	Ranks []int `json:"ranks"`
	// Groups are ranks that sum among themselves first.
	Groups [][]int `json:"groups"`
	// Leaders has the rank that leads each lane between nodes.
	Leaders []int `json:"leaders"`
}

// A Cost is one rank's work.
type Cost struct {
	// BytesSent and Messages count what goes to other nodes, without packet headers.
	BytesSent int64 `json:"bytes_sent"`
	Messages  int64 `json:"messages"`
	// Operations counts the pairs of elements combined.
	Operations int64 `json:"operations"`
}

// Stats is what one rank has done on a communicator, its set-up included.
type Stats struct {
	Cost
	Calls int64 `json:"calls"`
	// Last is the last collective that ran, for [Comm.Explain].
	Last Call `json:"last"`
}

// Stats returns this rank's counters. It waits for a call in progress to end.
func (c *Comm) Stats() (s Stats) {
	if c.Size() == 0 {
		return s
	}
	c.gate.hold(func() {
		s = Stats{Cost: costOf(&c.meter), Calls: c.calls}
		if p := c.last; p != nil && p.Caller() < call.Alloc {
			s.Last = callOf(p.AsCalled(c.Size()), c.inPlace)
		}
	})
	if o := c.post.office.Load(); o != nil {
		bytes, messages := o.Sent()
		s.Cost = s.plus(Cost{BytesSent: bytes, Messages: messages}, 1)
	}
	return s
}

// Explain says how a call would run on this communicator. It involves no other rank.
func (c *Comm) Explain(what Call) (*Explanation, error) {
	if c.Size() == 0 {
		return nil, invalid("Explain", "the communicator is nil: get one from Init")
	}
	s := scene{members: c.members, settings: c.settings, transport: c.transport(), fallbacks: c.fallbacks()}
	e, err := s.explain(what)
	if err != nil {
		return nil, invalid("Explain", "%w", err)
	}
	return e, nil
}

// Predict is [Comm.Explain] with no cluster, for ranks in a layout such as "4",
// "6x4" or "3,1,2" that each have a core. It reads the settings as Init does.
func Predict(layout string, what Call, opts ...Option) (*Explanation, error) {
	options := gather(opts)
	settings, settingsErr := config.Load(options.Given, os.Environ())
	nodeOf, layoutErr := plan.ParseSpec(layout)
	if err := errors.Join(options.Err, settingsErr, layoutErr); err != nil {
		return nil, invalid("Predict", "%w", err)
	}
	s := scene{settings: settings, transport: predictTransport(settings)}
	for rank, node := range nodeOf {
		s.members = append(s.members, plan.Member{Place: host.Unpinned, Node: node})
		if options.Places != nil {
			s.members[rank].Place = options.Places[rank]
		}
	}
	e, err := s.explain(what)
	if err != nil {
		return nil, invalid("Predict", "%w", err)
	}
	return e, nil
}

func costOf(m *kernel.Meter) Cost { return Cost{m.BytesSent, m.Messages, m.Operations} }

func callOf(s call.Signature, alloc bool) Call {
	c := Call{Collective: strings.ToLower(s.Kind.String())}
	if s.Kind != call.Barrier {
		c.Count, c.Type, c.Op, c.Root, c.Alloc = int(s.Count), s.Type.String(), Op(s.Op), int(s.Root), alloc
	}
	return c
}

// signature checks c, for a communicator of size ranks.
func (c Call) signature(size int) (s call.Signature, err error) {
	if s.Kind, err = call.ParseKind(c.Collective); err != nil || s.Kind == call.Barrier {
		return s, err
	}
	if s.Type, err = call.ParseType(cmp.Or(c.Type, "float32")); err != nil {
		return s, err
	}
	if s.Count = int64(c.Count); s.Count < 0 || s.Count > maxBytes/int64(s.Kind.Blocks(size)*s.Type.Size()) {
		return s, errors.New("the count must be 0 or more, and the buffer 128 TiB at most")
	}
	if s.Kind.Reduces() {
		s.Op = kernel.Op(c.Op)
	}
	if s.Kind.Rooted() {
		if c.Root < 0 || c.Root >= size {
			return s, call.BadRoot(c.Root, size)
		}
		s.Root = int32(c.Root)
	}
	return s, s.Check(size)
}
