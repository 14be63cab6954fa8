// Package tune measures the switch points of a job's own machines.
package tune

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
)

const (
	// Candidates take turns for so many rounds, since machines have slow phases.
	rounds = 3
	// A candidate replaces auto only if it is faster by margin in every round.
	margin = 1.1
	auto   = "auto"
)

// A trial finds the best value of one setting.
type trial struct {
	setting    string
	kind       call.Kind
	candidates []string // the first is auto
	sizes      []int
	// bySize says that the setting takes a value for each range of sizes.
	bySize bool
}

// powers lists from, factor times that, and so on up to last.
func powers(from, factor, last int) (sizes []int) {
	for size := from; size <= last; size *= factor {
		sizes = append(sizes, size)
	}
	return sizes
}

func withAuto(values []int, format func(int) string) []string {
	names := []string{auto}
	for _, value := range values {
		names = append(names, format(value))
	}
	return names
}

func trials(e *hier.Explanation, settings *config.Config) []trial {
	all := []trial{
		{setting: config.Small, candidates: withAuto(powers(2<<10, 4, config.MaxSmall), config.FormatSize), sizes: powers(4<<10, 2, config.MaxSmall)},
		{setting: config.Chunk, candidates: withAuto(powers(64<<10, 2, config.MaxChunk), config.FormatSize), sizes: []int{1 << 20, 8 << 20}},
	}
	if len(e.Nodes) == 1 {
		return all
	}
	all = append(all, trial{setting: config.Leaders, candidates: withAuto(powers(1, 2, config.MaxLeaders), strconv.Itoa), sizes: []int{8 << 20}})
	for _, kind := range call.Kinds(call.Pipelined) {
		t := trial{config.AlgorithmSettings[kind], kind, []string{auto}, powers(32<<10, 4, 8<<20), true}
		for _, a := range inter.Algorithms(kind) {
			if a != inter.Linear {
				t.candidates = append(t.candidates, a.Name)
			}
		}
		if kind == call.Bcast && settings.UsesMulticast() { // some switches flood it, so it must be asked for
			t.candidates = append(t.candidates, "multicast")
		}
		if !settings.Reproducible || !kind.Reduces() {
			all = append(all, t)
		}
	}
	return all
}

// Run returns the text of a settings file. All ranks see the same times, so they decide alike.
func Run(ctx context.Context, c *hier.Comm, terminal io.Writer) (string, error) {
	e, err := c.Explain(hier.Call{Collective: "allreduce", Count: 1})
	if err != nil {
		return "", err
	}
	if c.Size() == 1 || e.Algorithm.Name == inter.Linear.Name {
		return "", errors.New("there is nothing to tune: start 2 ranks or more, without a linear algorithm")
	}
	t := &tuner{world: c, chosen: map[string]string{}, buffer: make([]byte, 8<<20)}
	all, steps := trials(e, (*comm.Comm)(c).Path().Settings), 0
	for _, one := range all {
		t.chosen[one.setting], steps = auto, steps+rounds*len(one.candidates)
	}
	t.bar = bench.NewProgress(terminal, steps)
	defer t.bar.Hide()

	text := fmt.Sprintf("# From `hiercoll tune`, for %d rank(s) on %d node(s), transport %s.\n", c.Size(), len(e.Nodes), e.Transport.Name)
	for _, one := range all {
		times, err := t.measure(ctx, one)
		if err != nil {
			return "", err
		}
		value, gain := one.decide(times)
		t.chosen[one.setting] = value
		if value == auto {
			text += fmt.Sprintf("\n# None of %s was clearly faster.\n", strings.Join(one.candidates[1:], ", "))
		} else {
			text += fmt.Sprintf("\n# Up to %.2f times as fast as auto.\n", gain)
		}
		text += one.setting + "=" + value + "\n"
	}
	return text, nil
}

type tuner struct {
	world  *hier.Comm
	chosen map[string]string
	buffer []byte
	bar    bench.Progress
}

// measure returns times by round, candidate and size.
func (t *tuner) measure(ctx context.Context, one trial) (times [rounds][][]float64, err error) {
	for round := range times {
		for _, candidate := range one.candidates {
			settings := maps.Clone(t.chosen)
			settings[one.setting] = candidate
			bySize, err := t.measureWith(ctx, one, settings)
			if err != nil {
				return times, err
			}
			times[round] = append(times[round], bySize)
			t.bar.Step()
		}
	}
	return times, nil
}

func (t *tuner) measureWith(ctx context.Context, one trial, settings map[string]string) (times []float64, err error) {
	var opts []hier.Option
	for name, value := range settings {
		opts = append(opts, hier.WithSetting(name, value))
	}
	c, err := t.world.Dup(ctx, opts...)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	for _, size := range one.sizes {
		s := call.Signature{Kind: one.kind, Type: kernel.Float32, Count: int64(size / 4 / one.kind.Blocks(c.Size()))}
		dst, src := s.InPlace(c.Rank(), t.buffer[:s.Bytes(c.Size())])
		time, err := bench.Time(ctx, c, 2, min(40, max(3, (4<<20)/size)), func() { clear(src) }, bind.Call(ctx, c, s, dst, src))
		if err != nil {
			return nil, err
		}
		times = append(times, time)
	}
	return times, nil
}
