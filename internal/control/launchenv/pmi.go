package launchenv

import (
	"bufio"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/wire"
)

const (
	// maxPMILine is well above the protocol's own limit of 1024.
	maxPMILine = 8 << 10
	// maxShared bounds the bytes of a value that is read from a launcher's store.
	maxShared = 64 << 10
)

var errNoReply = errors.New("the connection has ended")

// A pmi speaks PMI-1 to MPICH's, Intel MPI's, MVAPICH's or Slurm's launcher.
//
// The session must be finalized, or the launcher kills the job when a rank exits.
// Go has no exit hook, so the session is finalized right after the exchange, and a later Init reuses the shared value.
type pmi struct {
	conn       io.ReadWriteCloser
	replies    *bufio.Scanner
	rank, size int
	shared     string
	// dialled says that this process connected to PMI_PORT. The launcher then expects a finalize even if the session is never used.
	dialled bool
}

// processPMI is the one session that a process can have.
var processPMI struct {
	sync.Mutex
	session *pmi
}

func newPMI(conn io.ReadWriteCloser) *pmi {
	p := &pmi{conn: conn, replies: bufio.NewScanner(conn)}
	p.replies.Buffer(nil, maxPMILine)
	return p
}

func pmiLaunch(ctx context.Context, _ *config.Config, e *environment) Launch {
	processPMI.Lock()
	defer processPMI.Unlock()
	if processPMI.session == nil {
		session, err := openPMI(ctx, e)
		e.err = errors.Join(e.err, pmiError(err))
		if e.err != nil {
			return Launch{}
		}
		processPMI.session = session
	}
	p := processPMI.session
	return Launch{Launcher: "PMI", Rank: p.rank, Size: p.size, Store: p, HostsAreUp: true}
}

func pmiError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("talking to the launcher over PMI: %w; or set HIER_RANK, HIER_SIZE and HIER_ADDR to do without it", err)
}

func openPMI(ctx context.Context, e *environment) (*pmi, error) {
	if e.has("PMI_FD") {
		rank, size, fd := e.number("PMI_RANK"), e.number("PMI_SIZE"), e.number("PMI_FD")
		if e.err != nil {
			return nil, nil
		}
		conn, err := inheritedConn(fd)
		if err != nil {
			return nil, fmt.Errorf("PMI_FD=%d: %w", fd, err)
		}
		p := newPMI(conn)
		p.rank, p.size = rank, size
		return p, nil
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", e.get("PMI_PORT"))
	if err != nil {
		return nil, err
	}
	p := newPMI(conn)
	p.dialled = true
	if err := wire.Within(ctx, conn, func() error { return p.identify(e.number("PMI_ID")) }); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return p, nil
}

// inherited keeps the garbage collector from closing PMI_FD, which this package does not own. The launcher
// would treat the close as the rank's death, and a stale PMI_FD may be any of the program's descriptors.
var inherited []*os.File

func inheritedConn(fd int) (net.Conn, error) {
	file := os.NewFile(uintptr(fd), "PMI_FD")
	inherited = append(inherited, file)
	return net.FileConn(file)
}

// identify gets the rank and size from a launcher that was reached through PMI_PORT.
func (p *pmi) identify(id int) error {
	if _, err := p.ask("initack", "cmd=initack pmiid=%d", id); err != nil {
		return err
	}
	for _, field := range []struct {
		name  string
		value *int
	}{{"size", &p.size}, {"rank", &p.rank}, {"debug", new(int)}} {
		reply, err := p.read("set")
		if err != nil {
			return err
		}
		if *field.value, err = strconv.Atoi(reply[field.name]); err != nil || *field.value < 0 {
			return fmt.Errorf("the launcher sent no %s", field.name)
		}
	}
	return nil
}

func (p *pmi) ask(want, format string, args ...any) (map[string]string, error) {
	if _, err := fmt.Fprintf(p.conn, format+"\n", args...); err != nil {
		return nil, err
	}
	return p.read(want)
}

func (p *pmi) read(want string) (map[string]string, error) {
	if !p.replies.Scan() {
		return nil, errors.Join(fmt.Errorf("no %s came: %w", want, errNoReply), p.replies.Err())
	}
	reply := environmentOf(strings.Fields(p.replies.Text())).values
	if rc, given := reply["rc"]; reply["cmd"] != want || given && rc != "0" {
		return nil, fmt.Errorf("expected %s, but got %.128q", want, p.replies.Text())
	}
	return reply, nil
}

func (p *pmi) Shared() string { return p.shared }

func (p *pmi) Share(ctx context.Context, value string) (string, error) {
	if p.shared != "" {
		return p.shared, nil
	}
	err := wire.Within(ctx, p.conn, func() (err error) {
		p.shared, err = p.broadcast(value)
		return err
	})
	return p.shared, pmiError(err)
}

// forgo finalizes an unused session if it was opened through PMI_PORT, since the launcher counts such a session as open.
func (p *pmi) forgo(ctx context.Context) error {
	if !p.dialled {
		return nil
	}
	return pmiError(wire.Within(ctx, p.conn, func() error {
		if err := p.begin(); err != nil {
			return err
		}
		return p.end()
	}))
}

func (p *pmi) begin() error {
	_, err := p.ask("response_to_init", "cmd=init pmi_version=1 pmi_subversion=1")
	if wire.HungUp(err) || errors.Is(err, errNoReply) {
		return fmt.Errorf("%w. It serves only one program in each rank, and another has probably run before this one: "+
			"give each program a launch of its own", err)
	}
	return err
}

func (p *pmi) end() error {
	p.dialled = false
	_, err := p.ask("finalize_ack", "cmd=finalize")
	return err
}

func (p *pmi) broadcast(value string) (string, error) {
	if err := p.begin(); err != nil {
		return "", err
	}
	maxes, err := p.ask("maxes", "cmd=get_maxes")
	if err != nil {
		return "", err
	}
	mine, err := p.ask("my_kvsname", "cmd=get_my_kvsname")
	if err != nil {
		return "", err
	}
	if p.rank == 0 {
		if err := p.put(mine["kvsname"], maxes["vallen_max"], value); err != nil {
			return "", err
		}
	}
	if _, err := p.ask("barrier_out", "cmd=barrier_in"); err != nil {
		return "", err
	}
	if value, err = p.get(mine["kvsname"]); err != nil {
		return "", err
	}
	return value, p.end()
}

// endMark follows the hexadecimal digits of the last piece of a value.
const endMark = "z"

// put stores value in pieces, since a launcher silently cuts what is longer than its limit.
func (p *pmi) put(space, limit, value string) error {
	length, err := strconv.Atoi(limit)
	if err != nil || length < 2 {
		return fmt.Errorf("vallen_max=%.32q is not a usable length", limit)
	}
	length = min(length-1, 256) // the limit counts a NUL, and a whole line must fit in 1024
	rest := hex.EncodeToString([]byte(value)) + endMark
	for piece := 0; rest != ""; piece++ {
		n := min(length, len(rest))
		if _, err := p.ask("put_result", "cmd=put kvsname=%s key=hiercoll-%d value=%s", space, piece, rest[:n]); err != nil {
			return err
		}
		rest = rest[n:]
	}
	return nil
}

func (p *pmi) get(space string) (string, error) {
	var text strings.Builder
	for piece := 0; text.Len() < 2*maxShared; piece++ {
		reply, err := p.ask("get_result", "cmd=get kvsname=%s key=hiercoll-%d", space, piece)
		if err != nil {
			return "", err
		}
		digits, last := strings.CutSuffix(reply["value"], endMark)
		text.WriteString(digits)
		if last {
			value, err := hex.DecodeString(text.String())
			return string(value), err
		}
		if digits == "" {
			break
		}
	}
	return "", errors.New("rank 0's address did not arrive whole")
}
