package coll

import (
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/shm"
	"github.com/hiercoll/hiercoll/topo"
)

// traffic is what one rank touches of its node's segment in one Allreduce, in 64-byte lines.
type traffic struct{ flags, data, remote int }

// modelTraffic makes a dry run of a call, and returns the most that any rank touches. A
// data line is remote if the rank that reserved its page is on another NUMA node.
func modelTraffic(t *testing.T, members []plan.Member, bytes int) (most traffic, groups [][]int) {
	settings := &config.Defaults().Values
	r := &dryRun{Inputs: Inputs{Layout: plan.NewLayout(members, settings), Settings: settings}}
	release, err := r.reserve(bytes)
	if err != nil {
		t.Fatal(err)
	}
	defer release()
	var starts []int
	for rank := range members {
		_, start, _ := shm.Extent(r.Layout, rank)
		starts = append(starts, start)
	}
	var p Plan
	s := call.Signature{Type: kernel.Float32, Count: int64(bytes / 4)}
	p.Choose(s, s, &r.Inputs)
	for rank := range members {
		var own traffic
		r.touch = func(memory []byte) {
			offset, lines := int(raw.Address(memory)-raw.Address(r.segment)), (len(memory)+63)/64
			if memory == nil {
				own.flags++
			} else if owner, _ := slices.BinarySearch(starts, offset+1); offset >= 0 && offset < len(r.segment) {
				if own.data += lines; members[owner-1].NUMA != members[rank].NUMA {
					own.remote += lines
				}
			}
		}
		if _, err := r.run(rank, &p); err != nil {
			t.Fatal(err)
		}
		most = traffic{max(most.flags, own.flags), max(most.data, own.data), max(most.remote, own.remote)}
	}
	return most, r.Layout.Nodes[0].Groups
}

// This is a model: it counts, and times nothing. docs/performance.md has its table.
func TestNoRanksShareGrowsWithTheNode(t *testing.T) {
	for _, k := range []struct {
		machine string
		ranks   []int
	}{{"48amd64", []int{24}}, {"128arm", []int{24, 128}}} {
		machine, err := topo.Read(testkit.Unpack(t, k.machine))
		if err != nil {
			t.Fatal(err)
		}
		for _, ranks := range k.ranks {
			var members []plan.Member
			for _, cpus := range host.Shares(machine, ranks) {
				members = append(members, plan.Member{Place: host.PlaceOf(machine, cpus, "")})
			}
			tiny, groups := modelTraffic(t, members, 8)
			large, _ := modelTraffic(t, members, 4<<20)
			t.Logf("%s, %d ranks in %d groups: 8 B %+v, 4 MiB %+v", k.machine, ranks, len(groups), tiny, large)

			// A tiny sum needs a group's posts and the groups' sums. A large one needs the message
			// staged, a share of it summed twice, and the result copied out; only that may be remote.
			fanIn, message := len(groups[0])+len(groups), 4<<20/64
			if tiny.flags > fanIn+4 || tiny.data > fanIn+4 || tiny.remote > len(groups)+2 ||
				large.data > 4*message || large.remote > message*3/2 || large.flags > message/8 {
				t.Error("a rank touches more than the algorithm needs")
			}
		}
	}
}
