package rendezvous

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// ReportDeath lets a launcher report a rank's death to rank 0, on the dead rank's behalf. The other ranks may still be in Init,
// where they would wait for the dead rank until the timeout. It returns whether any rank in Init got the report.
func ReportDeath(ctx context.Context, launch launchenv.Launch, token, how string) (wasHeard bool) {
	p := &participant{Launch: launch, config: config.Defaults(), log: zap.NewNop(), clock: wait.StartClock()}
	defer p.clock.Stop()
	p.config.Token = token
	_ = p.chooseSecret() // it cannot fail with a token
	ctx, cancel := wait.WithTimeout(ctx, p.config.Timeout)
	defer cancel()
	h := hello{Rank: p.Rank, Size: p.Size, IsFromLauncher: true, Fault: fault.New(fault.Died, p.Rank, "it %s before the job had started; see its output", how)}
	if p.Rank == 0 {
		return p.reportAsRoot(ctx, h)
	}
	return p.reportToRoot(ctx, h)
}

// reportAsRoot listens in place of the dead rank 0 until a rank connects, and then reports the death to the ranks that arrive.
func (p *participant) reportAsRoot(ctx context.Context, h hello) (wasHeard bool) {
	side, err := p.becomeRoot(ctx, nil)
	if err != nil {
		return false
	}
	defer side.close()
	r := side.(*root)
	for len(r.waiting) == 0 {
		select {
		case e := <-r.events:
			if e.session != nil && e.hello.IsFromLauncher { // another death report does not show that any rank is in Init
				_ = e.conn.Close()
			} else if e.session != nil {
				r.addWaiting(e.session)
			}
		case <-ctx.Done():
			return false
		}
	}
	r.refuseAll(ctx, h.Fault)
	return true
}

// reportToRoot keeps waiting for rank 0's answer for failureGrace after ctx ends. The same answer makes
// the ranks exit, so the launcher may cancel ctx before this function has read it.
func (p *participant) reportToRoot(ctx context.Context, h hello) (wasHeard bool) {
	side, err := p.findRoot(ctx, nil)
	if err != nil {
		return false
	}
	defer side.close()
	answer, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(failureGrace, giveUp) })
	defer stop()
	_, err = side.exchangeHello(answer, h)
	return err != nil && fault.From(err, 0).Rank == p.Rank // if rank 0 has only hung up, start-up may have succeeded
}
