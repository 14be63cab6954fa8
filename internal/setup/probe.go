package setup

import (
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// In a probe, each node's first leader sends to the next node's, all at once. The slowest of them counts.
const (
	probeMessage = 256 << 10
	longestBurst = 64 // messages
	// A burst shows the rate once it has lasted this long, and a few round trips. A shorter one may pass a switch's buffer unhindered.
	longEnough = 8 * time.Millisecond
	// A burst that lasts this long has had time to get over a lost packet.
	conclusive = time.Second
	// Four times the connections must be this much faster to be worth their descriptors and system calls.
	worthwhileGain = 1.3
	// If they gain less than this, the limit is no longer that of a connection, and more cannot help.
	promisingGain = 2
)

// probeLink measures the round trip, and the rate over more and more connections while that pays.
func (p *Path) probeLink(c step.Call) (best plan.Link, err error) {
	candidates := []int{1, 4, 16}
	if p.Settings.Connections != config.Auto {
		candidates = []int{p.Settings.Connections}
	}
	ring := probe{Path: p, call: c, waiter: &wait.Waiter{Bell: p.Waiter.Bell, Goroutines: p.Waiter.Goroutines, Monitor: c}}
	if leaders := p.Layout.LeadersOf(0); slices.Contains(leaders, p.Rank) {
		transports, err := p.Job.baseProvider().Open(p.Group, []transport.Channel{{Name: "probe", Ranks: leaders}}, p.Log)
		if err != nil {
			return best, err
		}
		node := p.Layout.NodeOf[p.Rank]
		ring.transport, ring.to, ring.from = transports[0], leaders[(node+1)%len(leaders)], leaders[(node+len(leaders)-1)%len(leaders)]
		ring.out, ring.in = make([]byte, probeMessage), make([]byte, probeMessage)
		defer ring.transport.Close()
	}
	steadyBefore := 0
	for _, connections := range candidates {
		link, steady, err := ring.measure(connections)
		if err != nil {
			return plan.Link{}, err
		}
		if float64(link.Rate) >= worthwhileGain*float64(best.Rate) {
			best = link
		}
		if link.Rate < promisingGain*steadyBefore {
			break
		}
		steadyBefore = steady
	}
	return best, nil
}

type probe struct {
	*Path
	call   step.Call
	waiter *wait.Waiter

	transport inter.Transport // nil on a rank that only agrees on the results
	to, from  int
	out, in   []byte
}

// measure sends longer and longer bursts. It takes the better of two that are long enough, since a lost packet may spoil one.
// It also returns the rate of the last one. A cap on a connection lets a first burst pass, so only that rate shows the cap.
func (p *probe) measure(connections int) (link plan.Link, steady int, err error) {
	link.Connections = connections
	transport.Spread(p.transport, connections)
	for messages, counted := 1, 0; counted < 2; {
		var took time.Duration
		if p.transport != nil {
			if took, err = p.burst(messages); err != nil {
				return link, 0, err
			}
			link.RoundTrip = transport.RoundTrip(p.transport, p.to)
		}
		slowest := []int64{int64(took), int64(link.RoundTrip)}
		if err := step.MaxOfEach(p.call, slowest); err != nil {
			return link, 0, err
		}
		if took, link.RoundTrip = time.Duration(slowest[0]), time.Duration(slowest[1]); took < max(longEnough, 3*link.RoundTrip) && messages < longestBurst {
			messages *= 4
			continue
		}
		steady = max(1, int(float64(messages*probeMessage)/max(took, time.Microsecond).Seconds()))
		link.Rate, counted = max(link.Rate, steady), counted+1
		if took > conclusive {
			break
		}
	}
	return link, steady, nil
}

// burst sends and receives so many messages. It returns the time from the first byte that arrived to the last.
func (p *probe) burst(messages int) (took time.Duration, err error) {
	if err := p.call.ExpectRound(); err != nil {
		return 0, err
	}
	defer p.call.EndWait()
	defer p.waiter.Moved()
	var first time.Time
	for sent, received, total := 0, 0, messages*probeMessage; err == nil && min(sent, received) < total; {
		before := sent + received
		if sent < total {
			sent, err = p.move(p.transport.Send, p.to, p.out, sent)
		}
		if received < total && err == nil {
			if received, err = p.move(p.transport.Recv, p.from, p.in, received); first.IsZero() && received > 0 {
				first = time.Now()
			}
			took = time.Since(first)
		}
		if err == nil {
			err = p.waiter.Turn(sent+received > before)
		}
	}
	return took, err
}

func (p *probe) move(transfer func(*wait.Waiter, int, []byte) (int, error), peer int, message []byte, done int) (int, error) {
	rest := message[done%probeMessage:]
	n, err := transfer(p.waiter, peer, rest)
	if n < len(rest) {
		p.waiter.OnRemote(peer)
	}
	return done + n, err
}
