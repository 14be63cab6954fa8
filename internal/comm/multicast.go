package comm

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A switch needs time to hear that a host has joined. So the trial is repeated after pauses that double, up to lastPause.
const firstPause, lastPause = 8 * time.Millisecond, time.Second

// trialRoots is how many of a lane's leaders send in the trial. With two, every leader has one to hear.
const trialRoots = 2

// errNoMulticast is in the error of a communicator that was asked for multicast, on a network that does not carry it.
var errNoMulticast = errors.New(config.Bcast + "=multicast cannot run")

// A multicastTrial gives a new communicator's lanes their multicast channels, if datagrams reach every leader.
// All ranks of the parent take the same steps, each of which is empty where there is nothing to do.
type multicastTrial struct {
	trial
	datagrams []multicast.Datagrams
	opened    []*multicast.Channel
}

// run tries the child's own provider, and then the one that works everywhere.
func (t *multicastTrial) run(child *Comm) error {
	providers := t.parent.job.providers
	needed := child != nil && child.layout.Distributed()
	objector, whys := 0, []string(nil)
	for i, p := range providers {
		t.provider, t.child = p, nil
		if needed && (i == len(providers)-1 || child.network.name == p.Capabilities().Name && child.mayMulticastOnHardware()) {
			t.child = child
		}
		tries := t.child != nil
		rank, why, err := t.try()
		switch {
		case err != nil:
			return err
		case tries && why != "":
			objector, whys = rank, append(whys, fmt.Sprintf("over %s, %s", p.Capabilities().Datagrams, why))
		case tries:
			needed, child.network.datagrams = false, p.Capabilities().Datagrams
		}
	}
	switch {
	case needed && child.group.Epoch == 0:
		return fault.New(fault.System, objector, "%w: %s; or choose another algorithm", errNoMulticast, strings.Join(whys, "; "))
	case needed: // a job that is recovering must not end for the sake of a faster Bcast
		child.engine.ForgoMulticast()
		child.network.multicastFailed = true
		if child.rank == 0 {
			child.Log().Warn(fmt.Sprintf("Bcast uses the ordinary links, because multicast has failed on rank %d: %s", t.parent.ids[objector], strings.Join(whys, "; ")))
		}
	case whys != nil && child.rank == 0:
		child.Log().Warn("multicast uses " + child.network.datagrams + ", because " + whys[0])
	}
	return t.parent.Barrier() // another child's failure must fail this call too
}

// mayMulticastOnHardware is false for simulated nodes, which keep their datagrams on loopback unless a setting names the transport.
func (c *Comm) mayMulticastOnHardware() bool {
	return c.settings.Net != "auto" || !transport.Channel{Ranks: c.allRanks()}.IsOnOneHost(c.group)
}

// try returns why the provider cannot multicast in this rank's child, if it cannot.
func (t *multicastTrial) try() (objector int, why string, err error) {
	defer t.closeUnused()
	if tries, err := Allgather(t.parent, t.child != nil); err != nil || !slices.Contains(tries, true) {
		return 0, "", err
	}
	limits, own := t.join()
	joined, err := t.firstObjection(own)
	if err != nil {
		return 0, "", err
	} else if joined.why != "" {
		t.child = nil
	}
	all, err := Allgather(t.parent, limits)
	if err == nil && t.child != nil {
		err = t.open(all)
	}
	heard := make([][trialRoots]bool, len(t.opened))
	for pause := firstPause; err == nil; pause *= 2 {
		var isDeaf []bool
		if own, err = t.listen(heard); err == nil {
			isDeaf, err = Allgather(t.parent, own != nil)
		}
		if !slices.Contains(isDeaf, true) || pause > lastPause {
			break
		}
		time.Sleep(min(pause, config.WarnAfter(t.parent.Failures().Timeout())))
	}
	if err != nil {
		return 0, "", err
	}
	if deaf, err := t.firstObjection(own); err != nil || deaf.why != "" {
		return deaf.objector, deaf.why, err
	}
	if t.child != nil {
		for _, channel := range t.opened {
			channel.Received, channel.Repaired = 0, 0 // what a switch lost while it learned of the group deserves no warning
		}
		t.child.engine.SetMulticast(t.opened)
		t.opened = nil
	}
	return joined.objector, joined.why, nil
}

func (t *multicastTrial) join() (multicast.Limits, error) {
	limits := multicast.Limits{DatagramBytes: math.MaxInt64, BufferBytes: math.MaxInt64}
	if t.child == nil {
		return limits, nil
	}
	t.channels = slices.DeleteFunc(t.child.placedChannels(), func(c transport.Channel) bool { return c.Memory == nil }) // the linear algorithms' has none
	for _, channel := range t.channels {
		d, err := t.provider.Multicast(t.child.group, channel, multicast.Address(t.child.group.Secret(t.name(channel))))
		if err != nil {
			return limits, err
		}
		t.datagrams, limits = append(t.datagrams, d), limits.Min(d.Limits())
	}
	return limits, nil
}

// name differs between providers, so that a second trial uses no datagram's number under the first one's key.
func (t *multicastTrial) name(channel transport.Channel) string {
	return t.provider.Capabilities().Datagrams + " " + channel.Name
}

func (t *multicastTrial) open(byRank []multicast.Limits) error {
	c, limits := t.child, byRank[t.ranks[0]]
	for _, rank := range t.ranks {
		limits = limits.Min(byRank[rank])
	}
	for _, channel := range t.channels {
		links, err := c.job.providers[len(c.job.providers)-1].Open(c.group, []transport.Channel{{Name: t.name(channel), Ranks: channel.Ranks}}, c.Log())
		if err != nil {
			return err
		}
		me := slices.Index(channel.Ranks, c.rank)
		t.opened = append(t.opened, multicast.New(t.datagrams[0], links[0], channel.Ranks, me, c.group.Secret(t.name(channel)), limits, c.Log()))
		t.datagrams = t.datagrams[1:]
	}
	return nil
}

// listen has each lane's first leaders send a pattern. Own says that nothing from one of them has yet come by multicast.
// Heard keeps that by lane and root, since on a large network that loses a little, every round misses some leader.
func (t *multicastTrial) listen(heard [][trialRoots]bool) (own, err error) {
	if t.child == nil {
		return nil, nil
	}
	w := t.waiter()
	err = t.parent.monitor.expectRound()
	for i, channel := range t.opened {
		for root := 0; root < trialRoots && err == nil; root++ {
			before, from := channel.Received, t.channels[i].Ranks[root]
			err = sendPattern(w, channel, root, from == t.child.rank)
			if heard[i][root] = heard[i][root] || from == t.child.rank || channel.Received > before; !heard[i][root] {
				own = fmt.Errorf("no datagram from rank %d reached it; let the firewall and the switch pass multicast to 239.192.0.0/14, "+
					"at the interfaces' MTU, and put all nodes in one subnet", t.ranks[from])
			}
		}
	}
	if link, isLink := errors.AsType[*inter.LinkError](err); isLink {
		err = &inter.LinkError{Rank: t.ranks[link.Rank], Err: link.Err}
	}
	return own, err
}

func sendPattern(w *wait.Waiter, channel *multicast.Channel, root int, isRoot bool) error {
	pattern, data := make([]byte, channel.SegmentBytes()), make([]byte, channel.SegmentBytes())
	for i := range pattern {
		pattern[i] = byte(i % 251)
	}
	if isRoot {
		copy(data, pattern)
	}
	for {
		moved, done, err := channel.Bcast(w, root, data, true)
		if err == nil {
			err = w.Turn(moved)
		}
		if err == nil && done && !bytes.Equal(data, pattern) {
			err = fmt.Errorf("%w: a pattern arrived changed", errNoMulticast)
		}
		if err != nil || done {
			return err
		}
	}
}

func (t *multicastTrial) closeUnused() {
	for _, d := range t.datagrams {
		d.Close()
	}
	for _, channel := range t.opened {
		channel.Close()
	}
	t.datagrams, t.opened = nil, nil
}
