package setup

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/trial"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A switch needs time to learn that a host has joined a group. So the pattern is resent after pauses that double, for a second in all.
	firstPause, patternRetries = 8 * time.Millisecond, 7
	// trialRoots is how many of a lane's leaders send in the trial. With two, every leader receives from at least one other.
	trialRoots = 2

	noMulticast = config.Bcast + "=multicast cannot run"
)

// tryMulticast gives a child's lanes multicast channels, if datagrams reach every leader. It tries the child's provider, then the base provider.
func (p *Path) tryMulticast(c step.Call, child Child) error {
	if child.Path == nil || !child.Layout.Distributed() {
		_, _, err := new(trial.Trial).Run(c)
		return err
	}
	m := &trialMulticast{Child: child, call: c, providers: []transport.Provider{p.Job.baseProvider()}}
	defer m.close()
	// Simulated nodes keep their datagrams on loopback, unless a setting names the transport.
	isSimulated := child.Settings.Net == "auto" && transport.Channel{Ranks: child.AllRanks()}.IsOnOneHost(child.Group)
	if child.Provider() != m.providers[0].Capabilities().Name && !isSimulated {
		m.providers = slices.Insert(m.providers, 0, p.Job.provider(child.Provider()))
	}
	isRequired := child.Group.Epoch == 0 // after a Shrink or Grow, fall back instead of failing the job
	t := trial.Trial{
		Ranks: child.Ranks, Log: child.Log, Labels: p.worldLabels(), IsRequired: isRequired,
		Stages:    []trial.Stage{{Do: m.join}, {Do: m.open}, {Do: m.listen, Retries: patternRetries}},
		Fallbacks: len(m.providers) - 1,
		Undo:      m.close,
		Next: func(last trial.Objection) phrase.Phrase {
			return phrase.Of("multicast tries %s, because over %s, %v", m.datagramsOf(1), m.datagramsOf(0), last.Why)
		},
		Otherwise: func(all []trial.Objection) phrase.Phrase {
			whys := phrase.Of("over %s, %v", m.datagramsOf(0), all[0].Why)
			if len(all) > 1 {
				whys = phrase.Of("%v; over %s, %v", whys, m.datagramsOf(1), all[1].Why)
			}
			if isRequired {
				return phrase.Of("%s: %v; or choose another algorithm", noMulticast, whys)
			}
			return phrase.Of("Bcast uses the ordinary links, because multicast has failed on rank %d: %v", phrase.Rank(all[len(all)-1].Rank), whys)
		},
	}
	objections, hasPassed, err := t.Run(c)
	if !hasPassed {
		child.Engine.ForgoMulticast()
		child.network.multicastFailed = true
		return err
	}
	for _, channel := range m.opened {
		channel.Received, channel.Repaired = 0, 0 // do not warn of datagrams lost while the switch learned the group
	}
	child.Engine.SetMulticast(m.opened)
	child.network.datagrams, m.opened = m.datagramsOf(len(objections)), nil
	return nil
}

// A trialMulticast holds the multicast channels under trial, for the lanes of a child that this rank leads.
type trialMulticast struct {
	Child
	call      step.Call
	providers []transport.Provider // indexed by trial.Attempt.Way
	channels  []transport.Channel
	joined    []multicast.Datagrams // for the channels that are not yet opened
	opened    []*multicast.Channel
	// heard is indexed by lane and root. It is kept across retries: on a large, slightly lossy network, every try misses some leader.
	heard [][trialRoots]bool
}

func (m *trialMulticast) datagramsOf(way int) string {
	return m.providers[way].Capabilities().Datagrams
}

// name differs between ways, so each way has its own key, and the second never reuses a datagram number under the first one's key.
func (m *trialMulticast) name(way int, channel transport.Channel) string {
	return m.datagramsOf(way) + " " + channel.Name
}

// join subscribes to each lane's multicast group, and tells the other ranks this rank's limits on datagram and buffer size.
func (m *trialMulticast) join(a *trial.Attempt) error {
	limits := multicast.Limits{DatagramBytes: math.MaxInt64, BufferBytes: math.MaxInt64}
	m.channels = slices.DeleteFunc(m.placedChannels(), func(c transport.Channel) bool { return c.Memory == nil }) // skip the linear channel
	for _, channel := range m.channels {
		d, err := m.providers[a.Way].Multicast(m.Group, channel, multicast.Address(m.Group.Secret(m.name(a.Way, channel))))
		if err != nil {
			return err
		}
		m.joined, limits = append(m.joined, d), limits.Min(d.Limits())
	}
	a.Note = limits
	return nil
}

// open gives each lane its multicast channel, with links on the base provider for resending lost datagrams.
func (m *trialMulticast) open(a *trial.Attempt) error {
	all := trial.Notes[multicast.Limits](a)
	limits := all[0]
	for _, others := range all {
		limits = limits.Min(others)
	}
	for _, channel := range m.channels {
		name := m.name(a.Way, channel)
		links, err := m.Job.baseProvider().Open(m.Group, []transport.Channel{{Name: name, Ranks: channel.Ranks}}, m.Log)
		if err != nil {
			return trial.Fatal(err)
		}
		m.opened = append(m.opened, multicast.New(m.joined[0], links[0], channel.Ranks, slices.Index(channel.Ranks, m.Rank), m.Group.Secret(name), limits, m.Log))
		m.joined = m.joined[1:]
	}
	m.heard = make([][trialRoots]bool, len(m.opened))
	return nil
}

// listen has each lane's first leaders send a pattern. It returns an error if no datagram of some root has arrived yet.
func (m *trialMulticast) listen(a *trial.Attempt) (missing error) {
	if a.Retry > 0 {
		time.Sleep(min(firstPause<<(a.Retry-1), config.WarnAfter(m.call.Group().Failures.Timeout())))
	}
	w := m.TrialWaiter(m.call)
	defer w.Moved()
	for i, channel := range m.opened {
		for root, from := range m.channels[i].Ranks[:trialRoots] {
			before := channel.Received
			if err := sendPattern(w, channel, root, from == m.Rank); err != nil {
				if link, isLink := errors.AsType[*inter.LinkError](err); isLink {
					err = &inter.LinkError{Rank: m.Ranks[link.Rank], Err: link.Err}
				}
				return trial.Fatal(err)
			}
			if m.heard[i][root] = m.heard[i][root] || from == m.Rank || channel.Received > before; !m.heard[i][root] {
				missing = phrase.Errorf("no datagram from rank %d reached it; let the firewall and the switch pass multicast to 239.192.0.0/14, "+
					"at the interfaces' MTU, and put all nodes in one subnet", phrase.Rank(m.Ranks[from]))
			}
		}
	}
	return missing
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
			err = fmt.Errorf("%s: a pattern arrived changed", noMulticast)
		}
		if err != nil || done {
			return err
		}
	}
}

func (m *trialMulticast) close() {
	for _, d := range m.joined {
		d.Close()
	}
	for _, channel := range m.opened {
		channel.Close()
	}
	m.joined, m.opened = nil, nil
}
