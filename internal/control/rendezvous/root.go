package rendezvous

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/ports"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// A session is one rank's connection to rank 0.
type session struct {
	conn  net.Conn
	hello hello
	card  *card
	// isDismissed says that it was told to connect again, with TLS.
	isDismissed bool
}

// An event is the next thing read from a session: its hello, its card, or an error.
// An event with no session is an error of the listener.
type event struct {
	*session
	card *card
	err  error
}

// A root is the role of rank 0.
type root struct {
	*participant
	server   *wire.Server
	claim    *ports.Claim
	events   chan event
	sessions []*session // by rank; rank 0 has no conn
	// waiting holds every session that has sent a hello, valid or not, and awaits an answer.
	waiting []*session
	// expected is the largest size that any rank has claimed.
	expected int
	welcomed bool
}

func (p *participant) becomeRoot(ctx context.Context, iface *Interface) (role, error) {
	r := &root{participant: p, events: make(chan event), sessions: make([]*session, p.Size), expected: p.Size}
	key, err := r.listen(ctx, iface)
	if err != nil {
		if r.server != nil {
			r.close()
		}
		return nil, err
	}
	r.rootKey = key.Key
	wire.Serve(r.server, key, r.receive, func(err error) {
		select {
		case r.events <- event{err: err}:
		default: // the next Accept reports the error again
		}
	})
	return r, nil
}

func (r *root) listen(ctx context.Context, iface *Interface) (key wire.Credential, err error) {
	pool := portsOf(r.config)
	switch {
	case r.Addr == "":
		return r.listenAndShare(ctx, iface, pool)
	case r.RootPorts != nil:
		host, _, _ := net.SplitHostPort(listenAddress(r.Addr)) // the launch has made the address
		pool.Only = r.RootPorts
		r.server, r.claim, err = pool.Listen(host)
		return r.startupKey(""), err
	}
	if r.server, err = wire.Listen(listenAddress(r.Addr)); errors.Is(err, syscall.EADDRINUSE) {
		return key, fault.New(fault.Invalid, 0, "%s is taken, by another program or a second rank 0: "+
			"give %s another port", r.Addr, config.Addr)
	} else if err != nil {
		return key, fmt.Errorf("%w: check %s", err, config.Addr)
	}
	return r.startupKey(""), nil
}

// listenAndShare picks a port, and tells the other ranks through the launcher's store. If there is none, it tells them that.
func (r *root) listenAndShare(ctx context.Context, iface *Interface, pool ports.Pool) (key wire.Credential, err error) {
	mine := rootInfo{Secret: rand.Text()}
	if earlier := r.Store.Shared(); earlier != "" {
		_ = json.Unmarshal([]byte(earlier), &mine) // this process wrote it
	}
	mine.IPs = nil
	for _, candidate := range interfaces() {
		if iface == nil || candidate.IP == iface.IP {
			mine.IPs = append(mine.IPs, candidate.IP.String())
		}
	}
	switch {
	case mine.Failure != "": // the store cannot take another value
		return key, errors.New(mine.Failure)
	case mine.Port != "":
		r.server, err = wire.Listen(":" + mine.Port)
	default:
		r.server, r.claim, err = pool.Listen("")
	}
	if errors.Is(err, ports.ErrNoneFree) {
		mine.Failure = err.Error()
		if _, shareErr := r.share(ctx, mine); shareErr == nil {
			_ = wire.Sleep(ctx, failureGrace) // a host program passes the value on only while Init runs
		}
	}
	if err != nil {
		return key, err
	}
	_, mine.Port, _ = net.SplitHostPort(r.server.Addr().String())
	mine, err = r.share(ctx, mine)
	return r.startupKey(mine.Secret), err
}

// receive reads one rank's messages, and then goes on reading to see if it leaves.
func (r *root) receive(ctx context.Context, conn net.Conn, _ struct{}) {
	defer conn.Close()
	s := &session{conn: conn}
	_ = wire.Within(ctx, conn, func() error {
		if err := r.checkUser(conn); err != nil {
			return err
		}
		if err := wire.Read(conn, wire.MaxFrame, &s.hello); err != nil {
			return err // probably a spare connection from dialAny, which tries several addresses
		}
		for e := (event{session: s}); ; {
			select {
			case r.events <- e:
			case <-ctx.Done():
				return nil
			}
			if e.err != nil {
				return nil
			}
			e.card = new(card)
			e.err = wire.Read(conn, wire.MaxFrame, e.card)
		}
	})
}

func (r *root) ownIP() string { return "" }

func (r *root) close() {
	r.server.Close()
	r.claim.Release()
}

func (r *root) exchangeHello(ctx context.Context, h hello) (w welcome, err error) {
	r.sessions[0] = &session{hello: h}
	failure := h.Fault
	for isComplete := false; failure == nil && !isComplete; {
		failure = r.gather(ctx, func(s *session) bool { return s != nil })
		isComplete = failure != nil || r.dismissSessionsInTheClear() == 0
	}
	if failure == nil {
		w, failure = r.welcome()
	}
	if failure != nil {
		r.refuseAll(ctx, failure)
		return w, failure
	}
	r.welcomed = true
	r.replyAll(ctx, w)
	return w, nil
}

// dismissSessionsInTheClear tells the ranks that connected without TLS to reconnect, if any rank requires TLS. It returns their number.
func (r *root) dismissSessionsInTheClear() (dismissed int) {
	if !slices.ContainsFunc(r.sessions, func(s *session) bool { return s.hello.Settings[config.Encrypt].Text == config.On }) {
		return 0
	}
	for rank, s := range r.sessions {
		if wire.IsInTheClear(s.conn) {
			_ = wire.Write(s.conn, welcome{MustEncrypt: true}) // a rank that has gone is reported as missing
			s.isDismissed, r.sessions[rank] = true, nil
			dismissed++
		}
	}
	r.waiting = slices.DeleteFunc(r.waiting, func(s *session) bool { return s.isDismissed })
	return dismissed
}

func (r *root) welcome() (welcome, *fault.Fault) {
	w := welcome{Secret: rand.Text()}
	settings := make([]config.Given, r.Size)
	for rank, s := range r.sessions {
		settings[rank], w.IsRestart = s.hello.Settings, w.IsRestart || s.hello.IsRestart
		if s.conn != nil {
			w.RootIP = cmp.Or(w.RootIP, localIP(s.conn))
		}
	}
	w.RootIP = cmp.Or(w.RootIP, loopbackIP())
	var err error
	if w.Settings, err = config.Agree(settings); err != nil {
		return w, fault.From(err, 0)
	}
	return w, nil
}

func (r *root) exchangeCards(ctx context.Context, c card) (table, error) {
	r.sessions[0].card = &c
	failure := c.Fault
	if failure == nil {
		failure = r.gather(ctx, func(s *session) bool { return s.card != nil })
	}
	// A rank that is done may call Init again, and must not find this listener.
	r.server.StopListening()
	if failure != nil {
		r.replyAll(ctx, table{Fault: failure.Remote()})
		return table{}, failure
	}
	t := table{Peers: make([]*control.Peer, r.Size)}
	for rank, s := range r.sessions {
		t.Peers[rank] = s.card.Peer
	}
	r.replyAll(ctx, t)
	if why := whyApart(t.Peers); why != nil {
		r.log.Info(r.options.Labels.Text(why))
	}
	return t, nil
}

// gather handles events until done holds for every rank's session.
func (r *root) gather(ctx context.Context, done func(*session) bool) *fault.Fault {
	missing := func() (ranks []int) {
		for rank, s := range r.sessions {
			if !done(s) {
				ranks = append(ranks, rank)
			}
		}
		return ranks
	}
	began, warning := r.clock.Elapsed(), time.After(config.WarnAfter(r.config.Timeout))
	for left := len(missing()); left > 0; {
		var expired <-chan time.Time
		if r.deadline > 0 {
			expired = time.After(r.deadline - r.clock.Elapsed())
		}
		select {
		case e := <-r.events:
			if e.session != nil && e.isDismissed {
				continue
			}
			if failure := r.handle(e); failure != nil {
				return failure
			}
			left--
		case <-warning:
			r.log.Warn(r.options.Labels.Sprintf("Init is still waiting for %v%s", phrase.Ranks(missing()), r.refusals()))
		case <-expired:
			if r.clock.Elapsed() < r.deadline { // this process was suspended meanwhile
				continue
			}
			return fault.New(fault.Timeout, missing()[0], "Init waited %v for %s of %d; check that every rank was started, "+
				"with the same %s and %s, or raise %s%s", (r.clock.Elapsed() - began).Round(10*time.Millisecond),
				phrase.Ranks(missing()), r.Size, config.Addr, config.Token, phrase.Timeout, r.refusals())
		case <-ctx.Done():
			return fault.FromContext(ctx, 0)
		}
	}
	return nil
}

// refusals returns a hint if a connection was refused for its version or key, since it may have come from a missing rank.
func (r *root) refusals() (hints string) {
	if r.server.SawOtherVersion() {
		hints = "; a caller with another version of hiercoll was refused: run one version everywhere"
	}
	if r.server.Refused() > 0 {
		hints += "; a caller with another key was refused: " + r.keyAdvice()
	}
	return hints
}

func (r *root) handle(e event) *fault.Fault {
	switch {
	case e.session == nil:
		return fault.From(e.err, 0)
	case errors.Is(e.err, wire.ErrTampered):
		return tamperedDuringInit(e.hello.Rank, e.hello.Who, e.err)
	case e.err != nil:
		return fault.New(fault.Died, e.hello.Rank, "its process (%s) left during Init; see its output", e.hello.Who)
	case e.card == nil:
		return r.admit(e.session)
	case e.card.Fault != nil:
		return e.card.Fault.Remote()
	case e.session.card != nil || !r.welcomed || e.card.Peer == nil:
		return fault.New(fault.System, e.hello.Rank, "it described itself out of turn")
	}
	e.session.card = e.card
	return nil
}

func tamperedDuringInit(rank int, who string, err error) *fault.Fault {
	return fault.New(fault.Cut, rank, "on the link between %v and rank %d (%s) during Init, %w; "+
		"the network is faulty, or someone alters its packets", rankZero, phrase.Rank(rank), who, err)
}

func (r *root) admit(s *session) *fault.Fault {
	h := s.hello
	r.addWaiting(s)
	switch {
	case h.Fault != nil:
		return h.Fault.Remote()
	case h.Size != r.Size || h.Rank < 0 || h.Rank >= r.Size:
		return fault.New(fault.Mismatch, h.Rank, "%v is in a job of %d ranks but rank %d (%s) in one of %d; "+
			"give all the same %s, and each job its own %s", rankZero, r.Size, phrase.Rank(h.Rank), h.Who, h.Size, config.Size, config.Addr)
	case r.sessions[h.Rank] != nil:
		return fault.New(fault.Mismatch, h.Rank, "both %s and %s claim to be rank %d; give each process its own %s",
			r.sessions[h.Rank].hello.Who, h.Who, phrase.Rank(h.Rank), config.Rank)
	}
	r.sessions[h.Rank] = s
	if theirs := r.clock.Elapsed() + h.Patience; h.Patience > 0 && (r.deadline == 0 || theirs < r.deadline) {
		r.deadline = theirs
	}
	return nil
}
