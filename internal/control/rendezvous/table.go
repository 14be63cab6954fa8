package rendezvous

import (
	"crypto/rand"
	"os"
	"slices"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

// process tells this process from all others.
var process = rand.Text()[:10]

func (p *participant) describe(nic string) *control.Peer {
	peer := &control.Peer{
		ID: p.Rank, Place: host.Unpinned, Label: p.config.Node, Host: p.hostname, PID: os.Getpid(), Process: process, Machine: host.BootID(),
	}
	if machine, err := topo.Read("/"); err != nil {
		p.log.Info("this rank counts as unpinned, because the machine's topology cannot be read", zap.Error(err))
	} else {
		peer.Place, peer.CPUs = host.PlaceOf(machine, machine.Allowed, nic), cpulist.Format(machine.Allowed)
		active := slices.DeleteFunc(machine.Ports, func(port topo.Port) bool { return !port.IsActive() })
		peer.RDMA = len(active) > 0
		if peer.RDMA && p.config.Net != "tcp" {
			peer.NearNIC = slices.ContainsFunc(active, func(port topo.Port) bool { return port.NUMA == peer.NUMA && port.NUMA != topo.None })
		}
	}
	if p.Rank < len(p.options.Places) {
		peer.Place = p.options.Places[p.Rank]
	}
	return peer
}

// whyApart explains ranks that run under one kernel and yet share no memory, or is nil if there are none.
func whyApart(peers []*control.Peer) phrase.Phrase {
	first := map[[2]string]int{}
	for rank, peer := range peers {
		place := [2]string{peer.Machine, peer.Label}
		if other, seen := first[place]; !seen {
			first[place] = rank
		} else if peer.Node != peers[other].Node {
			return phrase.Of("ranks %d and %d run under one kernel but use the network, because they have different "+
				"network namespaces or users; for shared memory, run them as one user and set %s to a folder that both have",
				phrase.Rank(other), phrase.Rank(rank), config.SocketDir)
		}
	}
	return nil
}
