package rendezvous

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// A visit is one rank's connection to rank 0.
type visit struct {
	conn  net.Conn
	hello hello
	card  *card
}

// news is the next thing that a visit sent: its hello, its card, or an error.
type news struct {
	*visit
	card *card
	err  error
}

// A root is the side of rank 0.
type root struct {
	*attendee
	server *wire.Server
	news   chan news
	visits []*visit // by rank; rank 0 has no conn
	// callers is all who have said hello, fit or not, and await an answer.
	callers []*visit
	// expected is the largest size that any rank has claimed.
	expected int
	welcomed bool
}

func (a *attendee) becomeRoot(ctx context.Context, iface *Interface) (meeting, error) {
	r := &root{attendee: a, news: make(chan news), visits: make([]*visit, a.Size), expected: a.Size}
	key, err := r.listen(ctx, iface)
	if err != nil {
		if r.server != nil {
			r.server.Close()
		}
		return nil, err
	}
	r.door = key
	wire.Serve(r.server, key, r.receive, func(err error) {
		select {
		case r.news <- news{err: err}:
		default: // it will fail again
		}
	})
	return r, nil
}

func (r *root) listen(ctx context.Context, iface *Interface) (key wire.Key, err error) {
	if r.Addr != "" {
		address, exposed := listenAddress(r.Addr)
		if r.server, err = wire.Listen(address); errors.Is(err, syscall.EADDRINUSE) {
			return nil, fault.New(fault.Invalid, 0, "%s is taken, by another program or a second rank 0: "+
				"give %s another port", r.Addr, config.Addr)
		} else if err != nil {
			return nil, fmt.Errorf("%w: check %s", err, config.Addr)
		}
		if exposed && r.config.Token == "" {
			r.log.Warn("anyone who can reach this port during Init can join the job: set the same secret in "+
				config.Token+" on every rank", zap.String("address", r.Addr))
		}
		return r.doorKey(""), nil
	}

	mine := invitation{Port: "0", Secret: rand.Text()}
	if earlier := r.Store.Shared(); earlier != "" {
		_ = json.Unmarshal([]byte(earlier), &mine) // this process wrote it
	}
	if r.server, err = wire.Listen(":" + mine.Port); err != nil {
		return nil, err
	}
	_, mine.Port, _ = net.SplitHostPort(r.server.Addr().String())
	mine.IPs = nil
	for _, candidate := range interfaces() {
		if iface == nil || candidate == *iface {
			mine.IPs = append(mine.IPs, candidate.IP.String())
		}
	}
	mine, err = r.share(ctx, mine)
	return r.doorKey(mine.Secret), err
}

// receive reads one rank's messages, and then goes on reading to see if it leaves.
func (r *root) receive(ctx context.Context, conn net.Conn, _ struct{}) {
	defer conn.Close()
	v := &visit{conn: conn}
	_ = wire.Within(ctx, conn, func() error {
		if err := r.vet(conn); err != nil {
			return err
		}
		if err := wire.Read(conn, wire.MaxFrame, &v.hello); err != nil {
			return err // it reached this rank at another address too
		}
		for n := (news{visit: v}); ; {
			select {
			case r.news <- n:
			case <-ctx.Done():
				return nil
			}
			if n.err != nil {
				return nil
			}
			n.card = new(card)
			n.err = wire.Read(conn, wire.MaxFrame, n.card)
		}
	})
}

func (r *root) ownIP() string { return "" }
func (r *root) close()        { r.server.Close() }

func (r *root) greet(ctx context.Context, h hello) (w welcome, err error) {
	r.visits[0] = &visit{hello: h}
	failure := h.Fault
	if failure == nil {
		failure = r.gather(ctx, func(v *visit) bool { return v != nil })
	}
	if failure == nil {
		w, failure = r.welcome()
	}
	if failure != nil {
		r.refuseAll(ctx, failure)
		return w, failure
	}
	r.welcomed = true
	r.tellAll(w)
	return w, nil
}

func (r *root) welcome() (welcome, *fault.Fault) {
	w := welcome{Secret: rand.Text()}
	settings := make([]config.Given, r.Size)
	for rank, v := range r.visits {
		settings[rank] = v.hello.Settings
		if v.conn != nil {
			w.RootIP = cmp.Or(w.RootIP, localIP(v.conn))
		}
	}
	w.RootIP = cmp.Or(w.RootIP, loopbackIP())
	var err error
	if w.Settings, err = config.Agree(settings); err != nil {
		return w, fault.From(err, 0)
	}
	return w, nil
}

func (r *root) exchange(ctx context.Context, c card) (table, error) {
	r.visits[0].card = &c
	failure := c.Fault
	if failure == nil {
		failure = r.gather(ctx, func(v *visit) bool { return v.card != nil })
	}
	// A rank that is done may call Init again, and must not find this listener.
	r.server.StopListening()
	if failure != nil {
		r.tellAll(table{Fault: failure.Remote()})
		return table{}, failure
	}
	cards := make([]card, r.Size)
	for rank, v := range r.visits {
		cards[rank] = *v.card
	}
	t := tabulate(cards)
	r.tellAll(t)
	if why := whyApart(cards); why != "" {
		r.log.Info(why)
	}
	return t, nil
}

// gather takes news until every rank's visit is done.
func (r *root) gather(ctx context.Context, done func(*visit) bool) *fault.Fault {
	missing := func() (ranks []int) {
		for rank, v := range r.visits {
			if !done(v) {
				ranks = append(ranks, rank)
			}
		}
		return ranks
	}
	began, warning := time.Now(), time.After(config.WarnAfter(r.config.Timeout))
	for left := len(missing()); left > 0; {
		var expired <-chan time.Time
		if !r.deadline.IsZero() {
			expired = time.After(time.Until(r.deadline))
		}
		select {
		case n := <-r.news:
			if failure := r.take(n); failure != nil {
				return failure
			}
			left--
		case <-warning:
			r.log.Warn("Init is still waiting for " + fault.Ranks(missing()))
		case <-expired:
			return fault.New(fault.Timeout, missing()[0], "Init waited %v for %s of %d; check that every rank was started, "+
				"with the same %s and %s, or raise %s", time.Since(began).Round(10*time.Millisecond),
				fault.Ranks(missing()), r.Size, config.Addr, config.Token, config.Timeout)
		case <-ctx.Done():
			return fault.FromContext(ctx, 0)
		}
	}
	return nil
}

func (r *root) take(n news) *fault.Fault {
	switch {
	case n.visit == nil:
		return fault.From(n.err, 0)
	case n.err != nil:
		return fault.New(fault.Died, n.hello.Rank, "its process (%s) left during Init; see its output", n.hello.Who)
	case n.card == nil:
		return r.admit(n.visit)
	case n.card.Fault != nil:
		return n.card.Fault.Remote()
	case n.visit.card != nil || !r.welcomed:
		return fault.New(fault.System, n.hello.Rank, "it described itself out of turn")
	}
	n.visit.card = n.card
	return nil
}

func (r *root) admit(v *visit) *fault.Fault {
	h := v.hello
	r.note(v)
	switch {
	case h.Fault != nil:
		return h.Fault.Remote()
	case h.Size != r.Size || h.Rank < 0 || h.Rank >= r.Size:
		return fault.New(fault.Mismatch, h.Rank, "rank 0 is in a job of %d ranks but rank %d (%s) in one of %d; "+
			"give all the same %s, and each job its own %s", r.Size, h.Rank, h.Who, h.Size, config.Size, config.Addr)
	case r.visits[h.Rank] != nil:
		return fault.New(fault.Mismatch, h.Rank, "both %s and %s claim to be rank %d; give each process its own %s",
			r.visits[h.Rank].hello.Who, h.Who, h.Rank, config.Rank)
	}
	r.visits[h.Rank] = v
	if theirs := time.Now().Add(h.Patience); h.Patience > 0 && (r.deadline.IsZero() || theirs.Before(r.deadline)) {
		r.deadline = theirs
	}
	return nil
}
