package trial_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/trial"
)

// Ranks 0 and 1 are one group, ranks 2 and 3 another, and rank 4 tries nothing. Only rank 1 has a fallback.
func TestGroupsReachTheirOwnVerdicts(t *testing.T) {
	for name, k := range map[string]struct {
		fails      func(rank int, a *trial.Attempt) bool
		isRequired bool
		want       [5]string
		said       string
	}{
		"all pass": {func(int, *trial.Attempt) bool { return false }, true, [5]string{"[] true 0", "[] true 0", "[] true 0", "[] true 0", "[] false 0"}, "[]"},
		"a retry":  {func(rank int, a *trial.Attempt) bool { return rank == 3 && a.Retry == 0 }, true, [5]string{"[] true 0", "[] true 0", "[] true 0", "[] true 0", "[] false 0"}, "[]"},
		"a fallback": {func(rank int, a *trial.Attempt) bool { return rank == 0 && a.Way == 0 }, true,
			[5]string{"[{0 [0 1]}] true 1", "[{0 [0 1]}] true 1", "[] true 0", "[] true 0", "[] false 0"}, "[next after rank 10]"},
		"no way": {func(rank int, _ *trial.Attempt) bool { return rank == 3 }, false,
			[5]string{"[] true 0", "[] true 0", "[{3 [2 3]}] false 1", "[{3 [2 3]}] false 1", "[] false 0"}, "[none for rank 13]"},
		"an error": {func(rank int, _ *trial.Attempt) bool { return rank == 3 }, true, [5]string{}, "[]"},
	} {
		core, logs := observer.New(zap.WarnLevel)
		hiertest.Run(t, "3,2", func(ctx context.Context, world *hier.Comm) error {
			c, rank, undone, got := (*comm.Comm)(world), world.Rank(), 0, ""
			tried := &trial.Trial{
				Ranks: []int{rank &^ 1, rank | 1}, Fallbacks: map[int]int{1: 1}[rank], Undo: func() { undone++ },
				Stages: []trial.Stage{{Do: func(a *trial.Attempt) error { a.Note = rank; return nil }}, {Retries: 1, Do: func(a *trial.Attempt) error {
					return map[bool]error{true: errors.New(fmt.Sprint(trial.Notes[int](a)))}[k.fails(rank, a)]
				}}},
				Next: func(o trial.Objection) phrase.Phrase { return phrase.Of("next after rank %d", phrase.Rank(o.Rank)) },
				Otherwise: func(all []trial.Objection) phrase.Phrase {
					return phrase.Of("none for rank %d", phrase.Rank(all[0].Rank))
				},
				IsRequired: k.isRequired, Log: zap.New(core), Labels: &phrase.Labels{Ranks: []int{10, 11, 12, 13, 14}},
			}
			if rank == 4 {
				tried = new(trial.Trial)
			}
			err := c.Do(ctx, call.Dup, func() error {
				objections, hasPassed, err := tried.Run(c.Steps())
				got = fmt.Sprint(objections, hasPassed, undone)
				return err
			})
			if k.want[rank] == "" && fmt.Sprint(err) != "Dup: rank 3: none for rank 3" || k.want[rank] != "" && (err != nil || got != k.want[rank]) {
				return fmt.Errorf("%s: got %q and %w", name, got, err)
			}
			return nil
		})
		var said []string
		for _, entry := range logs.All() {
			said = append(said, entry.Message)
		}
		if fmt.Sprint(said) != k.said {
			t.Errorf("%s: the log has %q", name, said)
		}
	}
}
