package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
)

func unreachable(err error) []Finding {
	return []Finding{{"reach", Fail, err.Error() + " (here, ranks count the nodes)", "let the nodes reach each other on all TCP ports, or set HIER_IFACE"}}
}

// checkPackets has every node send every other a few bytes, and then enough to fill the largest packets. It returns only a failure.
func checkPackets(ctx context.Context, leaders *hier.Comm) []Finding {
	if leaders.Size() < 2 {
		return nil
	}
	c, err := leaders.Dup(ctx, hier.WithTimeout(stallTime), hier.WithSetting(config.Log, "off"))
	if err != nil {
		return unreachable(err)
	}
	defer c.Close()
	toAll := func(bytes int) (err error) {
		out, in := make([]byte, bytes), make([]byte, bytes)
		for distance := 1; distance < c.Size() && err == nil; distance++ {
			err = hier.SendRecv(ctx, c, in, (c.Rank()+c.Size()-distance)%c.Size(), out, (c.Rank()+distance)%c.Size(), 0)
		}
		return cmp.Or(err, hier.Barrier(ctx, c))
	}
	if err := toAll(8); err != nil {
		return unreachable(err)
	}
	err = toAll(32 << 10)
	if f, isFault := errors.AsType[*fault.Fault](err); isFault && (f.Kind == fault.Timeout || f.Kind == fault.Lost) { // the kernel may give up first
		return []Finding{{"mtu", Fail, "small messages arrive and large ones do not, so the network drops packets that the interfaces' MTU allows; here that is " + describeMTUs(),
			"allow jumbo frames on every switch, or lower the MTU on every node, as in `ip link set eth0 mtu 1500`"}}
	} else if err != nil {
		return unreachable(err)
	}
	return nil
}

func describeMTUs() string {
	var mtus []string
	all, _ := net.Interfaces() // it is only shown
	for _, iface := range all {
		if iface.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp {
			mtus = append(mtus, fmt.Sprintf("%d on %s", iface.MTU, iface.Name))
		}
	}
	return strings.Join(mtus, ", ")
}

// checkNetwork has every node send to every other, and times the ways between them.
func checkNetwork(ctx context.Context, leaders *hier.Comm, settings *config.Config) []Finding {
	if leaders.Size() < 2 {
		return nil
	}
	pairs, err := leaders.Dup(ctx, hier.WithTimeout(stallTime), hier.WithSetting(config.Linear, "off"), hier.WithAlgorithm("allreduce", "pairwise"))
	if err != nil {
		return unreachable(err)
	}
	defer pairs.Close()
	const bytes = 8 << 20
	buffer := make([]float32, bytes/4)
	if err := hier.Allreduce(ctx, pairs, buffer, buffer, hier.Sum); err != nil {
		return unreachable(err)
	}
	var times [2]float64
	for i, count := range []int{1, len(buffer)} {
		times[i], err = bench.Time(ctx, leaders, 1, []int{50, 3}[i], func() {}, func() error {
			return hier.Allreduce(ctx, leaders, buffer[:count], buffer[:count], hier.Sum)
		})
		if err != nil {
			return unreachable(err)
		}
	}
	explanation, err := leaders.Explain(hier.Call{Collective: "barrier"})
	if err != nil {
		return unreachable(err)
	}
	nodes := float64(leaders.Size())
	return append([]Finding{
		{"reach", OK, fmt.Sprintf("each of %d nodes reaches every other", leaders.Size()), ""},
		checkTransport(explanation.Transport, settings),
		{"speed", OK, fmt.Sprintf("%.0f µs for a small Allreduce; %.2f Gbit/s a node for a large one", times[0], 2*(nodes-1)/nodes*8*bytes/times[1]/1e3), ""},
	}, checkFeatures(leaders)...)
}

// checkFeatures reports on what the settings ask of the network. Init has failed if it could not give that.
func checkFeatures(leaders *hier.Comm) (findings []Finding) {
	path := (*comm.Comm)(leaders).Path()
	settings := path.Settings
	if settings.Encrypt == config.On {
		findings = append(findings, Finding{"encryption", OK, "all links between nodes use TLS 1.3", ""})
	} else if ranks := path.PublicRanks(); len(ranks) > 0 && settings.Encrypt == config.Off {
		findings = append(findings, Finding{"encryption", Warn, fmt.Sprintf("the links to %d nodes leave private networks in the clear", len(ranks)), "unset " + config.Encrypt})
	} else if len(ranks) > 0 {
		findings = append(findings, Finding{"encryption", OK, fmt.Sprintf("the links to %d nodes leave private networks, and use TLS 1.3", len(ranks)), ""})
	}
	if settings.UsesMulticast() {
		findings = append(findings, Finding{"multicast", OK, path.Cluster().Datagrams + " datagrams reach every node", ""})
	}
	return findings
}
