package run

import (
	"context"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/hiercoll/hiercoll/internal/control/torchstore"
)

// This file gives PyTorch scripts what torchrun does: their variables, and a store. The launcher holds the store, so it outlives any rank.
// Each host has a door to it on loopback, and passes the bytes on with its events, so nothing unauthenticated crosses the network.

// launcherKey tells the Python package that the store is the launcher's.
const launcherKey = "/hiercoll-launcher"

// A storePiece is some bytes of one connection to the store, in either direction. With none, it ends the connection.
type storePiece struct {
	Conn int
	Data []byte
}

// A store is the launcher's side.
type store struct {
	server  *torchstore.Server
	clients map[[2]int]*torchstore.Client // by host and connection
}

func newStore() store {
	return store{torchstore.NewServer(map[string]string{launcherKey: ""}), map[[2]int]*torchstore.Client{}}
}

func (a *attempt) serveStore(host int, piece storePiece) {
	reply := func(data []byte) { a.runners[host].obey(command{Store: &storePiece{piece.Conn, data}}) }
	id := [2]int{host, piece.Conn}
	client, isKnown := a.store.clients[id]
	switch {
	case piece.Data == nil:
		if delete(a.store.clients, id); client != nil {
			client.Close()
		}
		return
	case !isKnown:
		client = a.store.server.Accept(reply)
		a.store.clients[id] = client
	case client == nil: // it has been turned away
		return
	}
	if err := client.Receive(piece.Data); err != nil {
		a.say("the store for PyTorch has closed a connection, because %v", err)
		client.Close()
		a.store.clients[id] = nil
		reply(nil)
	}
}

// A storeDoor is a host's side.
type storeDoor struct {
	listener net.Listener
	replies  sync.Map // a channel for each connection
	close    context.CancelFunc
}

// openStoreDoor gives a door with no listener on a host that has no loopback. Programs other than PyTorch's need none.
func openStoreDoor(events chan<- event) *storeDoor {
	ctx, cancel := context.WithCancel(context.Background())
	d := &storeDoor{close: cancel}
	if d.listener, _ = net.Listen("tcp", "127.0.0.1:0"); d.listener == nil {
		return d
	}
	context.AfterFunc(ctx, func() { _ = d.listener.Close() })
	go func() {
		for number := 0; ; number++ {
			conn, err := d.listener.Accept()
			if err != nil {
				_ = d.listener.Close() // so that later clients fail at once
				return
			}
			go d.relay(ctx, conn, number, events)
		}
	}()
	return d
}

func (d *storeDoor) relay(open context.Context, conn net.Conn, number int, events chan<- event) {
	ctx, cancel := context.WithCancel(open)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	replies := make(chan []byte, 8) // a client waits for each answer
	d.replies.Store(number, replies)
	defer d.replies.Delete(number)
	go func() {
		for ctx.Err() == nil {
			select {
			case data := <-replies:
				if _, err := conn.Write(data); err != nil || data == nil {
					cancel()
				}
			case <-ctx.Done():
			}
		}
	}()
	for buffer, n := make([]byte, 32<<10), 1; n > 0; {
		n, _ = conn.Read(buffer) // any error is the end
		select {
		case events <- event{Store: &storePiece{number, append([]byte(nil), buffer[:n]...)}}:
		case <-open.Done():
			return
		}
	}
}

func (d *storeDoor) pass(piece storePiece) {
	if replies, isOpen := d.replies.Load(piece.Conn); isOpen {
		select {
		case replies.(chan []byte) <- piece.Data:
		default: // it is not PyTorch's client, and does not read
		}
	}
}

// torchVariables are those of torchrun, for the process in one of the host's places.
func (h *localHost) torchVariables(index int) (variables []string) {
	spec := &h.spec
	rank, node := spec.Ranks[index], spec.NodeOf[spec.Ranks[index]]
	neighbours := slices.DeleteFunc(slices.Clone(spec.Ranks), func(other int) bool { return spec.NodeOf[other] != node })
	for name, number := range map[string]int{
		"RANK": rank, "WORLD_SIZE": spec.Size, "LOCAL_RANK": slices.Index(neighbours, rank), "LOCAL_WORLD_SIZE": len(neighbours),
		"GROUP_RANK": node, "TORCHELASTIC_RESTART_COUNT": spec.Restarts,
	} {
		variables = append(variables, name+"="+strconv.Itoa(number))
	}
	if h.door.listener == nil || slices.ContainsFunc(spec.Env, func(v string) bool { return strings.HasPrefix(v, "MASTER_") }) { // the user has another store
		return variables
	}
	host, port, _ := net.SplitHostPort(h.door.listener.Addr().String()) // it is a TCP address
	return append(variables, "MASTER_ADDR="+host, "MASTER_PORT="+port, "TORCHELASTIC_USE_AGENT_STORE=True", "TORCHELASTIC_RUN_ID="+spec.RunID)
}
