package rendezvous

import (
	"crypto/rand"
	"fmt"
	"os"
	"slices"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

// process tells this process from all others.
var process = rand.Text()[:10]

func (p *participant) describe(addr, nic string) card {
	c := card{Label: p.config.Node, Peer: control.Peer{Addr: addr, Host: p.hostname, PID: os.Getpid(), Process: process, Machine: host.BootID()}}
	c.Peer.Place = host.Unpinned
	if machine, err := topo.Read("/"); err != nil {
		p.log.Info("this rank counts as unpinned, because the machine's topology cannot be read", zap.Error(err))
	} else {
		c.Peer.Place, c.CPUs = host.PlaceOf(machine, machine.Allowed, nic), cpulist.Format(machine.Allowed)
		active := slices.DeleteFunc(machine.Ports, func(port topo.Port) bool { return !port.IsActive() })
		c.Peer.RDMA = len(active) > 0
		if c.Peer.RDMA && p.config.Net != "tcp" {
			c.Peer.NearNIC = slices.ContainsFunc(active, func(port topo.Port) bool { return port.NUMA == c.Peer.NUMA && port.NUMA != topo.None })
		}
	}
	if p.options.Places != nil {
		c.Peer.Place = p.options.Places[p.Rank]
	}
	return c
}

// tabulate makes the table, in which a rank is oversubscribed if its machine has more ranks than they have CPUs.
func tabulate(cards []card) table {
	ranks, cpus := map[string]int{}, map[string]map[int]bool{}
	for _, c := range cards {
		ranks[c.Peer.Machine]++
		if cpus[c.Peer.Machine] == nil {
			cpus[c.Peer.Machine] = map[int]bool{}
		}
		own, _ := cpulist.Parse(c.CPUs) // a rank that does not know counts as bringing none
		for _, cpu := range own {
			cpus[c.Peer.Machine][cpu] = true
		}
	}
	t := table{Peers: make([]control.Peer, len(cards))}
	for rank, c := range cards {
		t.Peers[rank] = c.Peer
		t.Peers[rank].Oversubscribed = ranks[c.Peer.Machine] > len(cpus[c.Peer.Machine])
	}
	return t
}

// whyApart explains ranks that run under one kernel and yet share no memory, or is "" if there are none.
func whyApart(cards []card) string {
	first := map[[2]string]int{}
	for rank, c := range cards {
		place := [2]string{c.Peer.Machine, c.Label}
		if other, seen := first[place]; !seen {
			first[place] = rank
		} else if c.Peer.Node != cards[other].Peer.Node {
			return fmt.Sprintf("ranks %d and %d run under one kernel but use the network, because they have different "+
				"network namespaces or users; for shared memory, run them as one user and set %s to a folder that both have",
				other, rank, config.SocketDir)
		}
	}
	return ""
}
