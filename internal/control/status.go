package control

import (
	"context"
	"encoding/hex"
	"strconv"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
)

const (
	// A rank has statusTime to answer, and then its host hostTime more. Together they keep `hiercoll status` within 2 s.
	statusTime = 1200 * time.Millisecond
	hostTime   = 300 * time.Millisecond
	// maxGathering bounds the connections that are open for that.
	maxGathering = 512
)

// SetReport says how this rank describes itself.
func (p *Plane) SetReport(report func() *status.Report) { p.report.Store(&report) }

func (p *Plane) ownReport() *status.Report {
	if report := p.report.Load(); report != nil {
		return (*report)()
	}
	return &status.Report{}
}

// Key is the same on all of the group's ranks, and differs between groups.
func (g *Group) Key() string { return hex.EncodeToString(g.id[:6]) + "." + strconv.Itoa(g.idOf(0)) }

// Gather asks the ranks with some IDs for their reports.
func (p *Plane) Gather(ctx context.Context, ids []int) []status.Rank {
	rows, slots := make([]status.Rank, len(ids)), make(chan struct{}, min(maxGathering, max(1, sys.OpenFileLimit()/8)))
	var asking sync.WaitGroup
	for rank, id := range ids {
		row := &rows[rank]
		*row = status.Rank{Rank: rank, ID: id, Host: p.Peer(id).Host, PID: p.Peer(id).PID}
		if id == p.rank {
			row.Report = p.ownReport()
			continue
		}
		slots <- struct{}{}
		asking.Go(func() {
			row.Report, row.State = p.askForReport(ctx, id)
			<-slots
		})
	}
	asking.Wait()
	return rows
}

func (p *Plane) askForReport(ctx context.Context, id int) (report *status.Report, whyNot status.State) {
	switch err := p.ask(ctx, id, request{Purpose: forStatus}, statusTime, wire.MaxTable, &report); {
	case err == nil:
		return report, ""
	case p.hasEnded(id, err):
		return nil, status.Ended
	case IsOwnFailure(err) || ctx.Err() != nil:
		return nil, status.Unknown
	case p.isLocal(id):
		return nil, status.Stopped
	}
	switch reach, _ := p.probe(ctx, id, hostTime); reach {
	case failure.Unreachable:
		return nil, status.Unreachable
	case failure.Ended:
		return nil, status.Ended
	default:
		return nil, status.Stopped
	}
}
