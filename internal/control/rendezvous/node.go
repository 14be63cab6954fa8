package rendezvous

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// maxSocketPath is Linux's limit on the path of a Unix socket.
const maxSocketPath = 107

// findNode returns a number that the ranks of this node share. A new rank takes the number of a member to which it can pass descriptors.
// Otherwise the ranks race to listen on one Unix socket, and each rank that receives a descriptor from the winner takes the winner's ID.
// Host names play no part. The function leave closes the socket.
func (p *participant) findNode(ctx context.Context, job control.Job, plane *control.Plane, members []*control.Peer) (node int, leave func(), err error) {
	machine := host.BootID()
	for _, member := range members {
		if member.Machine == machine && member.Label == p.config.Node && plane.CanPassDescriptors(ctx, member.ID) {
			return member.Node, func() {}, nil
		}
	}
	address := job.Socket("node", p.config.Node, machine, strconv.Itoa(os.Geteuid()))
	key := job.For("node", p.config.Node)
	server, err := wire.Listen(address)
	if err == nil {
		wire.Serve(server, key, func(_ context.Context, conn net.Conn, _ struct{}) {
			defer conn.Close()
			if proof, err := sys.NewEvent(); err == nil {
				defer proof.Close()
				_ = errors.Join(sys.SendFDs(conn.(*net.UnixConn), proof), wire.Write(conn, p.Rank)) // the dialling rank reports a failure
			}
		}, func(error) {})
		return p.Rank, server.Close, nil
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		node, err = dialNode(ctx, address, key)
	}
	if err != nil && !control.IsOwnFailure(err) {
		if ctx.Err() == nil {
			p.log.Warn("this rank cannot pass descriptors to the others of its node, so it counts as a node of its own "+
				"and uses the network", zap.Error(err))
		}
		node, err = p.Rank, nil
	}
	return node, func() {}, err
}

func dialNode(ctx context.Context, address string, key wire.Credential) (node int, err error) {
	conn, err := wire.Dial(ctx, address, key, struct{}{})
	// The winner may be between its bind and its listen.
	for pause := time.Millisecond; errors.Is(err, syscall.ECONNREFUSED) && pause < failureGrace; pause *= 2 {
		if err = wire.Sleep(ctx, pause); err == nil {
			conn, err = wire.Dial(ctx, address, key, struct{}{})
		}
	}
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	err = wire.Within(ctx, conn, func() error {
		proof, err := sys.RecvFDs(conn.(*net.UnixConn))
		sys.CloseAll(proof)
		if err != nil {
			return err
		}
		return wire.Read(conn, wire.MaxFrame, &node)
	})
	return node, err
}
