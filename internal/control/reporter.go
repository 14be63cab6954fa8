package control

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/control/wire"
)

const (
	// Rank 0 checks the job every checkEvery. It warns of a rank that is slow in slowChecks checks in a row, which is one minute.
	checkEvery = 10 * time.Second
	slowChecks = 6
	// A check first queries sampledRanks ranks. It queries all ranks only if one of the sample spends much time waiting.
	sampledRanks = 4
)

// A Reporter describes this rank, for `hiercoll status`. Any goroutine may call it.
type Reporter interface {
	Report() *status.Report
	// SlowShare is the fraction of the other ranks' time that a slow rank may cost before rank 0 warns. Zero turns the warning off.
	SlowShare() float64
}

// StartReporting answers `hiercoll status` until Close, and warns of a rank that stays slow. The world must have started.
func (p *Plane) StartReporting(jobID string, r Reporter) {
	p.reporter.Store(&r)
	diagnose := func(ctx context.Context) *status.Job { return p.statusOf(ctx, jobID) }
	server, err := status.Serve(jobID, p.rank, diagnose)
	if err != nil {
		p.World().Failures.Log.Info("`hiercoll status` cannot ask this rank", zap.Error(err))
	}
	p.spawn(func() {
		defer server.Close()
		p.watchForSlowRanks(r, diagnose)
	})
}

func (p *Plane) ownReport() *status.Report {
	if r := p.reporter.Load(); r != nil {
		return (*r).Report()
	}
	return &status.Report{}
}

// statusOf asks all ranks of the world.
func (p *Plane) statusOf(ctx context.Context, jobID string) *status.Job {
	world := p.World().Failures
	job := &status.Job{ID: jobID, Program: filepath.Base(append(slices.Clip(os.Args), "")[0]), Ranks: p.gather(ctx, world.Members)}
	if world.Labels != nil {
		job.Group = world.Labels.Name()
		for rank := range job.Ranks {
			job.Ranks[rank].Rank = world.Labels.Rank(rank)
		}
	}
	status.Diagnose(job)
	return job
}

func (p *Plane) watchForSlowRanks(r Reporter, diagnose func(context.Context) *status.Job) {
	checks, warned := map[int]int{}, map[int]bool{} // by ID
	for wire.Sleep(p.ctx, checkEvery) == nil {
		world, threshold := p.World().Failures, r.SlowShare()
		if world.Rank != 0 || len(world.Members) == 1 || threshold == 0 || !p.sampleWaitsMuch(world.Members, threshold/2) {
			clear(checks)
			continue
		}
		for _, row := range diagnose(p.ctx).Ranks {
			if checks[row.ID]++; !row.IsSlow || row.CostShare <= threshold {
				delete(checks, row.ID)
			}
			if checks[row.ID] == slowChecks && !warned[row.ID] {
				warned[row.ID] = true
				world.Log.Warn(fmt.Sprintf("rank %d (%s) is slow: for a minute it has kept coming last, which now costs the others %.0f%% of their time; "+
					"see `hiercoll status`, or raise %s", row.Rank, p.Describe(row.ID), 100*row.CostShare, config.SlowRank))
			}
		}
	}
}

// sampleWaitsMuch reports whether one of a few ranks, spread over the world, spends more than a share of its time waiting.
func (p *Plane) sampleWaitsMuch(world []int, share float64) bool {
	var ids []int
	for i := range sampledRanks {
		ids = append(ids, world[i*(len(world)-1)/(sampledRanks-1)])
	}
	return slices.ContainsFunc(p.gather(p.ctx, slices.Compact(ids)), func(row status.Rank) bool { return row.Report != nil && row.Report.Share > share })
}
