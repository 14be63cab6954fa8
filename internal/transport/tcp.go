package transport

import (
	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/wait"
)

type tcpProvider struct{}

func (tcpProvider) Capabilities() Capabilities {
	// A stream can be read in any pieces, but past this length the copy costs as much as the packet that it saves.
	return Capabilities{Name: "tcp", JoinBytes: 2 * inter.DivisibleBytes}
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
