package hier_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
)

// A world is a random layout with random settings.
type world struct {
	Layout   string
	Size     int
	Settings map[string]string
	Places   []host.Place
	// Edges are the sizes in bytes at which something changes.
	Edges []int
}

func drawWorld(t *rapid.T) world {
	var sizes []string
	for _, n := range rapid.SliceOfN(rapid.SampledFrom([]int{1, 1, 2, 2, 3, 4, 7}), 1, 5).Draw(t, "nodes") {
		sizes = append(sizes, strconv.Itoa(n))
	}
	w := world{Layout: strings.Join(sizes, ",") + rapid.SampledFrom([]string{"", ":cyclic"}).Draw(t, "order"), Settings: map[string]string{}}
	nodeOf, _ := plan.ParseSpec(w.Layout)
	w.Size = len(nodeOf)
	w.Edges = []int{0, 32, 64, 128, 256, plan.TinyBytes, 4 << 10}
	if chunk := rapid.SampledFrom([]int{0, 64, 200, 1024, 4096}).Draw(t, "chunk"); chunk > 0 {
		w.Settings[config.Chunk], w.Settings[config.Small] = strconv.Itoa(chunk), rapid.SampledFrom([]string{"0", "100", "1k"}).Draw(t, "small")
		w.Edges = append(w.Edges, chunk, 2*chunk, 3*chunk, 5*chunk, 17*chunk)
	} else {
		w.Edges = append(w.Edges, 16<<10, 32<<10, 64<<10, 128<<10, 256<<10, 512<<10, 1<<20)
	}
	maybe := func(name string, values ...string) {
		if rapid.IntRange(0, 4).Draw(t, "set "+name) == 4 {
			w.Settings[name] = rapid.SampledFrom(values).Draw(t, name)
		}
	}
	maybe(config.SHM, "off")
	maybe(config.Reproducible, "on")
	maybe(config.Leaders, "1", "2", "3", "8")
	for _, kind := range call.Kinds(call.Pipelined) {
		if w.Settings[config.Reproducible] == "" {
			maybe(config.AlgorithmSettings[kind], kind.Algorithms()...)
		}
	}
	maybe(config.Bcast, "multicast", "linear:0-1k,multicast:1k-") // it shares no code with the others, so it needs more turns
	if !*multicasts && strings.Contains(w.Settings[config.Bcast], "multicast") {
		delete(w.Settings, config.Bcast)
	}
	if rapid.Bool().Draw(t, "pinned") {
		for rank := range w.Size {
			numa := rank / rapid.SampledFrom([]int{1, 3}).Draw(t, "run") % 2
			w.Places = append(w.Places, host.Place{NUMA: numa, L3: numa, NearNIC: numa == 1})
		}
	}
	return w
}

func (w world) options() []hier.Option {
	opts := []hier.Option{func(o *config.Options) { o.Places = w.Places }, hier.WithSetting(config.Timeout, "60s")}
	for name, value := range w.Settings {
		opts = append(opts, hier.WithSetting(name, value))
	}
	return opts
}

// A step is one call, and where each rank's buffers lie.
type step struct {
	oracle.Case
	InPlace, Started bool
	// Shared has a bit for each rank whose buffers come from Alloc.
	SharedDst, SharedSrc uint64
	Offset               int
}

func drawCase(t *rapid.T, w world) oracle.Case {
	c := oracle.Case{Size: w.Size, Seed: rapid.Uint64().Draw(t, "seed")}
	c.Kind = rapid.SampledFrom(call.Kinds(call.Pipelined)).Draw(t, "kind")
	c.Type = kernel.Type(rapid.IntRange(0, int(kernel.NumTypes)-1).Draw(t, "type"))
	if c.Kind.Reduces() {
		c.Op = kernel.Op(rapid.IntRange(0, int(kernel.NumOps)-1).Filter(func(op int) bool { return kernel.Op(op).Check(c.Type) == nil }).Draw(t, "op"))
	}
	if c.Kind.Rooted() {
		c.Root = int16(rapid.IntRange(0, w.Size-1).Draw(t, "root"))
	}
	edge := rapid.SampledFrom(w.Edges).Draw(t, "edge") / c.Type.Size() / c.Kind.Blocks(w.Size)
	c.Count = int64(max(0, edge+rapid.SampledFrom([]int{-1, 0, 1, 3, edge / 3}).Draw(t, "beside")))
	return c
}

func drawStep(t *rapid.T, w world) step {
	who := rapid.OneOf(rapid.Just(uint64(0)), rapid.Just(^uint64(0)), rapid.Uint64())
	s := step{Case: drawCase(t, w), InPlace: rapid.Bool().Draw(t, "in place"), Offset: rapid.IntRange(0, 9).Draw(t, "offset")}
	s.Started = rapid.IntRange(0, 5).Draw(t, "started") == 5
	if s.SharedDst = who.Draw(t, "shared dst"); rapid.Bool().Draw(t, "alike") {
		s.SharedSrc = s.SharedDst
	} else {
		s.SharedSrc = who.Draw(t, "shared src")
	}
	return s
}

// arenas are a rank's memory: ordinary and from Alloc, for outputs and for inputs.
type arenas [2][2][]byte

const guard = 0xA5

// place returns a buffer at an offset that differs from rank to rank, and a check of the bytes around it.
func (s step) place(memory [2][]byte, shared uint64, rank, length int) (buffer []byte, intact func() bool) {
	start := 16 + (s.Offset+rank)%10*s.Type.Size()
	area := memory[shared>>(rank%64)&1][:start+length+16]
	copy(area, bytes.Repeat([]byte{guard}, len(area)))
	return area[start:][:length], func() bool {
		return bytes.Count(area[:start], []byte{guard})+bytes.Count(area[start+length:], []byte{guard}) == start+16
	}
}

func (s step) run(ctx context.Context, c *hier.Comm, memory arenas) error {
	rank := c.Rank()
	dstLength, srcLength := s.Lengths()
	dst, dstIntact := s.place(memory[0], s.SharedDst, rank, max(dstLength, srcLength))
	src, srcIntact := s.place(memory[1], s.SharedSrc, rank, srcLength)
	inPlace := s.InPlace || s.Kind == call.Bcast
	if inPlace {
		dst, src = s.Signature.InPlace(rank, dst)
	}
	dst = dst[:dstLength]
	s.Filler(rank)(src)
	input := bytes.Clone(src)
	run := bind.Call(ctx, c, s.Signature, dst, src)
	if s.Started && rank%2 == 0 { // the others make the same call, and block
		run = (*comm.Comm)(c).Start(ctx, s.Signature.Args(dst, src)).Wait
	}
	if err := run(); err != nil {
		return err
	}
	switch wrong := s.Wrong(rank, dst); {
	case wrong > 0:
		return fmt.Errorf("%d wrong elements", wrong)
	case !dstIntact() || !srcIntact():
		return errors.New("memory beside a buffer changed")
	case (!inPlace || s.Kind == call.Reduce && rank != int(s.Root)) && !bytes.Equal(input, src):
		return errors.New("the input changed")
	}
	return nil
}

func runSteps(ctx context.Context, c *hier.Comm, steps []step) error {
	longest := 0
	for _, s := range steps {
		longest = max(longest, s.Bytes(s.Size)+256)
	}
	var memory arenas
	for i := range memory {
		shared, err := hier.Alloc[byte](ctx, c, longest)
		if err != nil {
			return err
		}
		defer hier.Free(shared) //nolint:errcheck // TestAllocAndFree checks it
		memory[i] = [2][]byte{make([]byte, longest), shared}
	}
	for i, s := range steps { // with no barrier between them
		if err := s.run(ctx, c, memory); err != nil {
			return fmt.Errorf("step %d, %v: %w", i, s.Signature, err)
		}
	}
	return nil
}

func mustSucceed(t *rapid.T, w world, body func(context.Context, *hier.Comm) error) {
	errs, err := hiertest.Errors(t.Context(), w.Layout, body, w.options()...)
	if err := errors.Join(append(errs, err)...); err != nil {
		t.Fatalf("%+v:\n%v", w, err)
	}
}

func TestCollectivesMatchANaiveReference(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := drawWorld(t)
		steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step { return drawStep(t, w) }), 12, 24).Draw(t, "steps")
		mustSucceed(t, w, func(ctx context.Context, c *hier.Comm) error { return runSteps(ctx, c, steps) })
	})
}

func TestExplanationsEqualTheCounters(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := drawWorld(t)
		cases := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) oracle.Case { return drawCase(t, w) }), 4, 8).Draw(t, "cases")
		alloc := rapid.Bool().Draw(t, "alloc")
		mustSucceed(t, w, func(ctx context.Context, c *hier.Comm) error {
			for _, k := range cases {
				if err := compareWithExplanation(ctx, c, k.Signature, alloc); err != nil {
					return fmt.Errorf("%v: %w", k.Signature, err)
				}
			}
			return nil
		})
	})
}

func compareWithExplanation(ctx context.Context, c *hier.Comm, s call.Signature, alloc bool) (err error) {
	whole := make([]byte, s.Bytes(c.Size()))
	if alloc {
		if whole, err = hier.Alloc[byte](ctx, c, len(whole)); err != nil {
			return err
		}
		defer hier.Free(whole) //nolint:errcheck // TestAllocAndFree checks it
	}
	dst, src := s.InPlace(c.Rank(), whole)
	before := c.Stats()
	if err := bind.Call(ctx, c, s, dst, src)(); err != nil {
		return err
	}
	if calls := c.Stats().Calls - before.Calls; calls != 1 {
		return fmt.Errorf("it counted as %d calls", calls)
	}
	return checkCost(c, before, c.Stats().Last)
}
