package control

import (
	"context"
	"encoding/hex"
	"strconv"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/sys"
)

const (
	// A rank has statusTime to answer. If it does not, its host has hostTime more. Together they keep `hiercoll status` within 2 s.
	statusTime = 1200 * time.Millisecond
	hostTime   = 300 * time.Millisecond
	// maxGathering bounds the connections that gather has open at once.
	maxGathering = 512
)

// Key is the same on all of the group's ranks, and differs between groups.
func (g *Group) Key() string { return hex.EncodeToString(g.id[:6]) + "." + strconv.Itoa(g.idOf(0)) }

// gather asks the ranks with some IDs for their reports.
func (p *Plane) gather(ctx context.Context, ids []int) []status.Rank {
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
	reach, err := p.query(ctx, id, request{Purpose: forStatus}, statusTime, hostTime, &report)
	if err != nil && (IsOwnFailure(err) || ctx.Err() != nil) {
		return nil, status.Unknown
	} else if reach != failure.Answered {
		return nil, map[failure.Reach]status.State{failure.Mute: status.Stopped, failure.Ended: status.Ended, failure.Unreachable: status.Unreachable}[reach]
	}
	return report, ""
}

// ShowCalls sets the function that lists this rank's latest collectives for CallsOf. The MPI layer uses it, since MPI serves some calls.
func (g *Group) ShowCalls(calls func() *call.Log) { g.calls.Store(&calls) }

// CallsOf asks a rank for its latest collectives: see ShowCalls. It returns nil if no answer comes.
func (g *Group) CallsOf(ctx context.Context, rank int) (calls *call.Log) {
	if err := g.plane.ask(ctx, g.idOf(rank), request{Purpose: forCalls, Group: g.id}, statusTime, &calls); err != nil {
		return nil
	}
	return calls
}

func (p *Plane) answerCalls(id ID) *call.Log {
	if g := p.group(id); g != nil && g.calls.Load() != nil {
		return (*g.calls.Load())()
	}
	return nil
}
