package transport

import (
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/wait"
)

type tcpProvider struct{}

func (tcpProvider) Capabilities() Capabilities {
	// A stream can be read in any pieces, but past this length the copy costs as much as the packet that it saves.
	return Capabilities{Name: "tcp", Datagrams: "UDP", JoinBytes: tcp.WholeBytes}
}

func (tcpProvider) Offered(*control.Peer) bool { return true }
func (tcpProvider) Probe() error               { return nil }

// Trial has nothing to do: start-up has crossed the same network.
func (tcpProvider) Trial(*wait.Waiter, inter.Transport, int, int) error { return nil }

func (tcpProvider) Open(group *control.Group, channels []Channel, _ *zap.Logger) (transports []inter.Transport, _ error) {
	for _, channel := range channels {
		transports = append(transports, tcp.New(group, "tcp/"+channel.Name))
	}
	return transports, nil
}

func (tcpProvider) Multicast(group *control.Group, channel Channel, address netip.AddrPort) (multicast.Datagrams, error) {
	me := group.Failures.Rank
	own := group.IP(me)
	sharesHost := slices.ContainsFunc(channel.Ranks, func(rank int) bool { return rank != me && group.IP(rank) == own })
	if channel.IsOnOneHost(group) {
		own = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return multicast.OpenUDP(address, own, sharesHost)
}
