package setup_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A counting provider is a layer over TCP, as encryption would be.
type counting struct {
	transport.Provider
	trialErr error
	sent     sync.Map // by channel
}

func (*counting) Capabilities() transport.Capabilities {
	return transport.Capabilities{Name: "counting", Hardware: "abacus", JoinBytes: inter.DivisibleBytes}
}

func (p *counting) Trial(*wait.Waiter, inter.Transport, int, int) error { return p.trialErr }

func (p *counting) Open(group *control.Group, channels []transport.Channel, log *zap.Logger) ([]inter.Transport, error) {
	channels = slices.Clone(channels)
	for i := range channels {
		channels[i].Name = "counted " + channels[i].Name
	}
	transports, err := p.Provider.Open(group, channels, log)
	for i, t := range transports {
		sent, _ := p.sent.LoadOrStore(channels[i].Name, new(atomic.Int64))
		transports[i] = counted{t, sent.(*atomic.Int64)}
	}
	return transports, err
}

type counted struct {
	inter.Transport
	sent *atomic.Int64
}

func (t counted) Send(w *wait.Waiter, to int, data []byte) (int, error) {
	n, err := t.Transport.Send(w, to, data)
	t.sent.Add(int64(n))
	return n, err
}

func TestANewProviderNeedsNoChangeToTheCore(t *testing.T) {
	usual := transport.Providers
	defer func() { transport.Providers = usual }()
	for trialErr, want := range map[error]string{nil: "counting: counted lane 0, counted lane 1, counted messages", errors.New("no beads"): "tcp: "} {
		tcp := usual(nil)[len(usual(nil))-1]
		p := &counting{Provider: tcp, trialErr: trialErr}
		transport.Providers = func(*config.Values) []transport.Provider { return []transport.Provider{p, tcp} }
		var choice hier.Choice
		hiertest.Run(t, "2x2", func(ctx context.Context, c *hier.Comm) error {
			e, err := c.Explain(hier.Call{Collective: "barrier"})
			if err == nil && c.Rank() == 0 {
				choice = e.Transport
			}
			return errors.Join(err, ranks.Sum(ctx, c, 1<<20), hier.SendRecv(ctx, c, []int{0}, c.Rank()^2, []int{0}, c.Rank()^2, 0))
		})
		var used []string
		p.sent.Range(func(name, sent any) bool {
			if sent.(*atomic.Int64).Load() > 0 {
				used = append(used, name.(string))
			}
			return true
		})
		if slices.Sort(used); choice.Name+": "+strings.Join(used, ", ") != want {
			t.Errorf("got %v on %q, want %q", choice, used, want)
		}
		if trialErr != nil {
			testkit.Contains(t, choice.Why, fmt.Sprint(trialErr))
		}
	}
}

// A manifold provider has three kinds of device, of which only one works.
type manifold struct {
	counting
	working int
}

func (*manifold) Kinds() int { return 3 }

func (p *manifold) Open(group *control.Group, channels []transport.Channel, log *zap.Logger) ([]inter.Transport, error) {
	if len(channels) > 0 && channels[0].Alternative != p.working {
		return nil, fmt.Errorf("kind %d has no beads", channels[0].Alternative)
	}
	return p.counting.Open(group, channels, log)
}

func TestTheNextKindOfDeviceIsTried(t *testing.T) {
	usual := transport.Providers
	defer func() { transport.Providers = usual }()
	for working, want := range []string{"counting", "counting", "counting", "kind 0 has no beads"} {
		tcp := usual(nil)[len(usual(nil))-1]
		p := &manifold{counting{Provider: tcp}, working}
		transport.Providers = func(*config.Values) []transport.Provider { return []transport.Provider{p, tcp} }
		hiertest.Run(t, "3x2", func(ctx context.Context, c *hier.Comm) error {
			child, err := c.Split(ctx, []int{0, 1, 0, 1, -1, 1}[c.Rank()], 0)
			for _, c := range []*hier.Comm{c, child} {
				if err == nil && c != nil {
					e, _ := c.Explain(hier.Call{Collective: "barrier"})
					testkit.Contains(t, fmt.Sprint(e.Transport), want)
					err = ranks.Sum(ctx, c, 1<<16)
				}
			}
			return errors.Join(err, hier.SendRecv(ctx, c, []int{0}, (c.Rank()+3)%6, []int{0}, (c.Rank()+3)%6, 0))
		})
	}
}
