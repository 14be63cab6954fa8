package rendezvous

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// The launcher ends the report when the last rank has exited, which can be before rank 0's answer is read.
func TestADeathReportAwaitsItsAnswerPastTheEndOfTheJob(t *testing.T) {
	needSupport(t)
	for name, test := range map[string]struct {
		act      func(*root, event)
		wasHeard bool
	}{
		"answers":      {func(r *root, e event) { r.refuseAll(t.Context(), r.handle(e)) }, true},
		"hangs up":     {func(r *root, _ event) { r.close() }, false},
		"stays silent": {func(*root, event) {}, false},
	} {
		t.Run("rank 0 "+name, func(t *testing.T) {
			t.Parallel()
			launch := launchenv.Launch{Size: 2, Addr: "@hiercoll-" + rand.Text()}
			p := &participant{Launch: launch, config: config.Defaults(), log: zap.NewNop()}
			p.config.Token = rand.Text()
			_ = p.chooseSecret()
			side, err := p.becomeRoot(t.Context(), nil)
			if err != nil {
				t.Fatal(err)
			}
			defer side.close()

			job, endJob := context.WithCancel(t.Context())
			wasHeard := make(chan bool)
			launch.Rank = 1
			go func() { wasHeard <- ReportDeath(job, launch, p.config.Token, "exited") }()
			r := side.(*root)
			report := <-r.events
			endJob()
			time.Sleep(50 * time.Millisecond) // time enough for a report that gives up at once to do so
			test.act(r, report)
			if got := <-wasHeard; got != test.wasHeard {
				t.Errorf("ReportDeath returned %t", got)
			}
		})
	}
}

func TestTheDeathOfRankZeroIsToldToARankThatComesLate(t *testing.T) {
	needSupport(t)
	t.Parallel()
	launch, token := launchenv.Launch{Size: 2, Addr: "@hiercoll-" + rand.Text()}, rand.Text()
	wasHeard := make(chan bool, 1)
	go func() { wasHeard <- ReportDeath(t.Context(), launch, token, "exited") }()

	p := &participant{Launch: launch, config: config.Defaults(), log: zap.NewNop(), clock: wait.StartClock()}
	defer p.clock.Stop()
	p.Rank, p.config.Token = 1, token
	_ = p.chooseSecret()
	side, err := p.findRoot(t.Context(), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer side.close()
	time.Sleep(failureGrace + 200*time.Millisecond) // the grace must begin with the first hello, and not before
	if _, err = side.exchangeHello(t.Context(), hello{Rank: 1, Size: 2}); err == nil || !strings.Contains(err.Error(), "it exited before the job had started") {
		t.Fatal(err)
	}
	if !<-wasHeard {
		t.Error("ReportDeath returned false")
	}
}
