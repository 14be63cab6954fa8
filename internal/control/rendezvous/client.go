package rendezvous

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/keyfile"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// Rank 0's next address is tried when the last has failed, or has not answered for stagger.
	stagger      = 250 * time.Millisecond
	maxRetryWait = 250 * time.Millisecond
	// unknownNameTime is how long to retry a host name that does not resolve, if the host is known to be up.
	unknownNameTime = 5 * time.Second
)

// A client is the role of every rank other than 0.
type client struct {
	*participant
	conn net.Conn
}

// chooseSecret picks the secret that authenticates start-up: the token, else a secret from the launcher's store, else the user's key file.
// A Unix socket needs no secret, because the kernel identifies the peer's user.
func (p *participant) chooseSecret() (err error) {
	p.credential = wire.Credential{Key: wire.Key(p.config.Token), Encrypt: p.config.Encrypt}
	switch {
	case p.config.Token != "" || strings.HasPrefix(p.Addr, "@"):
	case p.Addr == "":
		p.credential.TLSSecret = sync.OnceValues(keyfile.Load)
	default:
		p.credential.Key, err = keyfile.Load()
	}
	return err
}

// startupKey returns the credential for connections to rank 0. The secret comes from the launcher's store, and is empty without a store.
func (p *participant) startupKey(secret string) wire.Credential {
	return p.credential.For("start-up", p.Job, secret)
}

// keyAdvice says what to do about ranks whose keys differ.
func (p *participant) keyAdvice() string {
	if p.config.Token != "" {
		return "give every rank the same " + config.Token
	}
	return "if the ranks' hosts or users do not share " + keyfile.Name + ", " + keyfile.Advice
}

// checkUser rejects another user's process on a Unix socket, if there is no token to keep it out.
// It passes an empty list of descriptors each way, because passing descriptors checks the peer's user.
func (p *participant) checkUser(conn net.Conn) error {
	local, isLocal := conn.(*net.UnixConn)
	if !isLocal || p.config.Token != "" {
		return nil
	}
	if err := sys.SendFDs(local); err != nil {
		return err
	}
	fds, err := sys.RecvFDs(local)
	sys.CloseAll(fds)
	return err
}

// share passes rank 0's rootInfo through the launcher's store.
func (p *participant) share(ctx context.Context, mine rootInfo) (roots rootInfo, err error) {
	text, _ := json.Marshal(mine) // strings cannot fail
	shared, err := p.Store.Share(ctx, string(text))
	if err != nil && ctx.Err() != nil {
		return roots, fault.New(fault.Timeout, fault.NoRank,
			"after %v, not all ranks have called Init under %s; check that each does", p.config.Timeout, p.Launcher)
	}
	if err == nil {
		err = json.Unmarshal([]byte(shared), &roots)
	}
	if err == nil && len(roots.IPs) == 0 {
		err = phrase.Errorf("%v's host has no interface that is up: run `ip link set lo up` there", rankZero)
	}
	return roots, err
}

// findRoot dials until rank 0 answers: it may start late, and its host's name may resolve late.
// It rereads the launcher's store on each try, since the store may still hold the address from an earlier Init.
func (p *participant) findRoot(ctx context.Context, iface *Interface) (role, error) {
	var status atomic.Value
	status.Store("it has not answered yet")
	warning := time.AfterFunc(min(config.WarnAfter(p.config.Timeout), wire.SilentAfter), func() {
		p.log.Warn(p.options.Labels.Sprintf("Init is still waiting for %v", rankZero), zap.String("at", cmp.Or(p.Addr, p.Launcher)), zap.Any("cause", status.Load()))
	})
	defer warning.Stop()

	addresses, key, reach := append([]string{p.Addr}, p.Elsewhere...), p.startupKey(""), reachability{since: p.clock.Elapsed(), limit: p.config.HostTimeout}
	_, hasTimeout := p.config.Given[config.Timeout]
	reach.knowsName = (p.HostsAreUp || p.Addr == "") && !hasTimeout
	var trusted time.Time // before this time, a refusal may only mean that the store's value is stale
	for pause := time.Millisecond; ; pause = min(2*pause, maxRetryWait) {
		if p.Addr == "" {
			info, err := p.share(ctx, rootInfo{})
			if err != nil {
				return nil, err
			}
			if next := p.startupKey(info.Secret); !bytes.Equal(next.Key, key.Key) {
				addresses, key, trusted = info.addresses(ctx, p.preferredIP(ctx, iface)), next, time.Now().Add(failureGrace)
				reach.since = p.clock.Elapsed()
			}
			if info.Failure != "" {
				if time.Now().After(trusted) || wire.Sleep(ctx, pause) != nil {
					return nil, fault.New(fault.System, 0, "%.1024s", info.Failure).Remote()
				}
				continue
			}
		}
		where := strings.Join(addresses, " or ")
		conn, err := p.dialRoot(ctx, addresses, key)
		switch {
		case err == nil:
			p.rootKey = key.Key
			return &client{p, conn}, nil
		case control.IsOwnFailure(err):
			return nil, err
		case p.RootPorts != nil && ctx.Err() == nil && isAnotherListener(err): // rank 0 will skip that port
			reach.since = p.clock.Elapsed()
			status.Store(oneLine(err))
		case errors.Is(err, wire.ErrVersion):
			return nil, fault.New(fault.Mismatch, 0, "%w", err)
		case errors.Is(err, wire.ErrRefused) && time.Now().After(trusted), errors.Is(err, wire.ErrStranger) && p.Addr != "":
			return nil, fault.New(fault.Invalid, p.Rank, "looking for %v at %s: %s; %s, "+
				"and give each job its own port in %s", rankZero, where, oneLine(err), p.keyAdvice(), config.Addr)
		case ctx.Err() == nil && reach.isHopeless(err, p.clock.Elapsed()):
			return nil, fault.New(fault.Lost, 0, "rank %d cannot reach its host at %.512s: %.1024s; check the firewall, or set %s to "+
				"an address of that host that all ranks can reach, and a free port", phrase.Rank(p.Rank), where, oneLine(err), config.Addr)
		case ctx.Err() == nil:
			status.Store(oneLine(err))
		}
		expired := p.deadline > 0 && p.clock.Elapsed() > p.deadline
		if !expired {
			expired = wire.Sleep(ctx, pause) != nil
		}
		if expired {
			return nil, fault.New(fault.Timeout, 0, "%v did not answer at %s within %v (%v); "+
				"check that it runs, and that %s names its host", rankZero, where, p.config.Timeout, status.Load(), config.Addr)
		}
	}
}

// dialRoot tries each address once. Where they have several ports, another program may accept on one and never answer, so it gives up on that.
func (p *participant) dialRoot(ctx context.Context, addresses []string, key wire.Credential) (net.Conn, error) {
	if p.RootPorts != nil {
		var cancel context.CancelFunc
		ctx, cancel = wait.WithTimeout(ctx, answerTime+time.Duration(len(addresses))*stagger)
		defer cancel()
	}
	return dialAny(ctx, wire.Dialer{}, addresses, key)
}

func isAnotherListener(err error) bool {
	return errors.Is(err, wire.ErrRefused) || errors.Is(err, wire.ErrStranger) || errors.Is(err, wire.ErrVersion)
}

// preferredIP is this host's address on the network that the user has named, if any.
func (p *participant) preferredIP(ctx context.Context, iface *Interface) netip.Addr {
	if iface != nil {
		return iface.IP
	} else if p.Near == "" {
		return netip.Addr{}
	}
	return RouteTo(ctx, p.Near)
}

// A reachability distinguishes a rank 0 that starts late from a host that cannot be reached.
type reachability struct {
	since     time.Duration // when the host last answered, or the search began
	limit     time.Duration // HIER_HOST_TIMEOUT
	knowsName bool          // the host runs already, so its name should resolve
}

func (r *reachability) isHopeless(err error, now time.Duration) bool {
	if lookup, isUnknown := errors.AsType[*net.DNSError](err); isUnknown && !lookup.IsTimeout && !errors.Is(err, syscall.ECONNREFUSED) {
		return r.knowsName && now-r.since > unknownNameTime
	}
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, wire.ErrRefused) || wire.HungUp(err) {
		r.since = now
	}
	return r.limit > 0 && now-r.since > r.limit
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }

// dialAny returns the first connection that proves key, preferring earlier addresses.
func dialAny(ctx context.Context, dialer wire.Dialer, addresses []string, key wire.Credential) (winner net.Conn, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type outcome struct {
		conn net.Conn
		err  error
	}
	outcomes := make(chan outcome)
	turn := make(chan struct{})
	close(turn)
	for _, address := range addresses {
		mine, next := turn, make(chan struct{})
		turn = next
		go func() {
			<-mine
			pass := sync.OnceFunc(func() { close(next) })
			timer := time.AfterFunc(stagger, pass)
			defer timer.Stop()
			var o outcome
			if o.conn, o.err = dialer.Dial(ctx, address, key, struct{}{}); o.err == nil {
				cancel()
			}
			pass()
			outcomes <- o
		}()
	}
	for range addresses {
		o := <-outcomes
		switch {
		case o.err != nil:
			err = errors.Join(err, o.err)
		case winner == nil:
			winner = o.conn
		default:
			_ = o.conn.Close()
		}
	}
	if winner != nil {
		return winner, nil
	}
	return nil, err
}

func (c *client) ownIP() string { return localIP(c.conn) }
func (c *client) close()        { _ = c.conn.Close() }

func (c *client) exchangeHello(ctx context.Context, h hello) (w welcome, err error) {
	if err := wire.Within(ctx, c.conn, func() error { return c.checkUser(c.conn) }); err != nil {
		return w, phrase.Errorf("meeting %v at %s: %w; ranks of different users need the same %s", rankZero, c.Addr, err, config.Token)
	}
	if c.deadline > 0 {
		h.Patience = max(time.Millisecond, c.deadline-c.clock.Elapsed())
	}
	err = c.roundTrip(ctx, h, &w, &w.Fault)
	return w, err
}

func (c *client) exchangeCards(ctx context.Context, own card) (t table, err error) {
	if err = c.roundTrip(ctx, own, &t, &t.Fault); err == nil && len(t.Peers) != c.Size {
		err = phrase.Errorf("%v described %d ranks, not %d", rankZero, len(t.Peers), c.Size)
	}
	return t, err
}

// roundTrip sends a message to rank 0 and reads the reply. The argument refusal must point to the reply's Fault field.
func (c *client) roundTrip(ctx context.Context, message, reply any, refusal **fault.Fault) error {
	err := exchange(ctx, c.conn, message, reply)
	switch {
	case err != nil && ctx.Err() != nil:
		return fault.New(fault.Timeout, 0, "%v stopped answering during Init, for %v; check its process", rankZero, c.config.Timeout)
	case errors.Is(err, wire.ErrTampered):
		return tamperedDuringInit(c.Rank, c.who(), err)
	case err != nil:
		return fault.New(fault.Died, 0, "it left during Init (%v); see its output", err)
	case *refusal != nil:
		return (*refusal).Remote()
	}
	return nil
}

func exchange(ctx context.Context, conn net.Conn, message, reply any) error {
	return wire.Within(ctx, conn, func() error {
		_ = wire.Write(conn, message) // if the other end has hung up, it may have said why first
		return wire.Read(conn, wire.MaxTable, reply)
	})
}
