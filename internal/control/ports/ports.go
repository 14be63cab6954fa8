// Package ports picks the TCP ports that hiercoll listens on, within HIER_PORTS if that is set.
//
// Binding alone cannot share out a range. A port in TIME_WAIT needs SO_REUSEADDR, with which several sockets can bind one
// port until one listens. And the agent of `hiercoll run` must keep a port for a rank that binds it later.
//
// So a process first claims a port, by binding an abstract Unix socket that is named after it. Such a name belongs to
// the network namespace, as the port does. It has one owner at a time, and the kernel frees it when the owner ends.
package ports

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// A full range is searched again, since a rank that is ending or a start-up that has finished is about to free its ports.
const (
	searches    = 6
	searchPause = 100 * time.Millisecond
)

// ErrNoneFree is in the error of a search that finds no port.
var ErrNoneFree = errors.New("too few free ports")

// A Pool is the ports to pick from. With its zero value, the kernel picks.
type Pool struct {
	Range config.PortRange
	// Except is a port that is never picked, because a setting names it and it may not be bound yet.
	Except uint16
	// Only, if not nil, lists the only ports of Range to try, in order.
	Only []uint16
}

// A Claim keeps other pickers on this host from a port. Release it once the port is closed.
type Claim struct {
	once sync.Once
	fd   sys.FD
}

// Release gives the port up. It does nothing to a nil Claim, or a second time.
func (c *Claim) Release() {
	if c != nil {
		c.once.Do(c.fd.Close)
	}
}

// Of is the port of an address, or 0 if it has none.
func Of(address string) uint16 {
	_, text, _ := net.SplitHostPort(address)
	port, _ := strconv.ParseUint(text, 10, 16)
	return uint16(port)
}

// Listen listens on a free port of host, or of all interfaces if host is empty.
func (p Pool) Listen(host string) (server *wire.Server, claim *Claim, err error) {
	claim, err = p.Pick(func(port uint16) (err error) {
		server, err = wire.Listen(net.JoinHostPort(host, strconv.Itoa(int(port))))
		return err
	})
	return server, claim, err
}

// Pick calls bind with one claimed port after another, until it succeeds. Without a range the port is 0, and the Claim is nil.
func (p Pool) Pick(bind func(port uint16) error) (*Claim, error) {
	if p.Range.Len() == 0 {
		return nil, bind(0)
	}
	candidates, privileged := p.candidates(), ""
	for search := range searches {
		if search > 0 {
			time.Sleep(searchPause)
		}
		for _, port := range candidates {
			switch claim, err := take(port, bind); {
			case errors.Is(err, syscall.EACCES):
				privileged = ", and this user may not bind some of them (those below 1024 need root)"
			case !errors.Is(err, syscall.EADDRINUSE):
				return claim, err
			}
		}
	}
	return nil, fmt.Errorf("%s=%v has %w on this host%s: a rank needs 2 ports (under PyTorch and MPI, 2 for each of its groups), "+
		"and a job up to 2 more on each host; widen the range, or end what holds its ports", config.Ports, p.Range, ErrNoneFree, privileged)
}

// candidates starts at a random port, so that pickers seldom collide and a port is seldom used again at once.
func (p Pool) candidates() []uint16 {
	ports := slices.Clone(p.Only)
	if ports == nil {
		start := rand.IntN(p.Range.Len())
		for i := range p.Range.Len() {
			ports = append(ports, p.Range.At(start+i))
		}
	}
	return slices.DeleteFunc(ports, func(port uint16) bool { return port == p.Except })
}

func take(port uint16, bind func(port uint16) error) (*Claim, error) {
	fd, err := sys.ClaimName("@hiercoll-port-" + strconv.Itoa(int(port)))
	if err != nil {
		return nil, err
	}
	if err := bind(port); err != nil {
		fd.Close()
		return nil, err
	}
	return &Claim{fd: fd}, nil
}
