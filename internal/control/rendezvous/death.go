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

// ReportDeath is for a launcher that lets a job go on without one of its ranks. The job may still be in start-up, which
// would wait for that rank in vain. It reports the death on that rank's behalf, and returns whether any rank was there to hear.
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

// reportAsRoot listens in the place of rank 0 until some rank has come.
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
			if e.session != nil && e.hello.IsFromLauncher { // that says nothing of whether any rank is in start-up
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

// reportToRoot waits for rank 0's answer a little longer than ctx lasts. The ranks exit on
// that same answer, so the launcher may end ctx before it has been read here.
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
