package control

import (
	"context"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
)

// network adapts a Group to the failure.Network interface.
type network Group

func (n *network) NodeOf(rank int) int      { return n.plane.Peer(rank).Node }
func (n *network) Name(rank int) string     { return n.plane.Name(rank) }
func (n *network) Describe(rank int) string { return n.plane.Describe(rank) }
func (n *network) GiveUp(l failure.Loss)    { (*Group)(n).lose(l) }

func (n *network) Tell(notice failure.Notice) {
	for _, l := range n.plane.allLinks() {
		(*Group)(n).tell(l, notice)
	}
}

func (n *network) Link(ctx context.Context, rank int) (gone bool) {
	for ctx.Err() == nil {
		w := n.plane.watch(rank, 0)
		select {
		case <-w.done:
		case <-ctx.Done():
			return false
		}
		if w.gone || !n.plane.isLinked(rank) {
			return w.gone
		}
		// The rank may have closed the communicator before this link existed, so ask it.
		var report failure.Report
		if reach, _ := n.plane.query(ctx, rank, request{Purpose: forReport, Group: n.id}, time.Hour, probeTimeout, &report); reach == failure.Answered || reach == failure.Ended {
			return report.Closed || reach == failure.Ended
		}
		_ = wire.Sleep(ctx, answerTimeout) // the loop checks the context
	}
	return false
}

func (n *network) Ask(ctx context.Context, rank int) failure.Report {
	var report failure.Report
	question := request{Purpose: forReport, Group: n.id}
	reach, err := n.plane.query(ctx, rank, question, answerTimeout, probeTimeout, &report)
	if reach == failure.Mute && !n.plane.isLocal(rank) { // its host may have come back between the question and the probe
		reach, err = n.plane.query(ctx, rank, question, answerTimeout, probeTimeout, &report)
	}
	report.Reach = reach
	if reach == failure.Unreachable {
		report.Loss = n.plane.diagnose(ctx, rank, err)
	}
	return report
}

func (n *network) IsCutOffFrom(ctx context.Context, rank, other int) bool {
	t := n.plane.testify(ctx, rank, other)
	return t.Witness == failure.Answered && !t.Reached
}
