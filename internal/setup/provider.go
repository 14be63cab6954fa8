package setup

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/internal/trial"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// tryProvider moves a child's lanes to a provider, if a test pattern passes round each lane's ring of leaders on that provider.
func (p *Path) tryProvider(c step.Call, child Child, provider transport.Provider, settings *config.Config) (hasPassed bool, err error) {
	name := provider.Capabilities().Name
	isRequired := settings.Net == name
	if !isRequired && (settings.Net != "auto" || settings.Encrypt == config.On) {
		return false, nil
	}
	tries := child.Path != nil && child.wants(provider)
	switch why, isRefused := p.network.refused[name]; {
	case isRequired:
	case p.Size()-len(p.lacking(provider)) < 2: // no child wants it
		return false, nil
	case isRefused:
		if tries {
			child.refuse(provider, why)
		}
		return false, nil
	}
	if !tries {
		_, _, err := new(trial.Trial).Run(c)
		return false, err
	}

	lanes := &trialLanes{Child: child, call: c, provider: provider, firstAlternative: p.network.alternative}
	defer lanes.close()
	why := func(all []trial.Objection) phrase.Phrase {
		return phrase.Of("rank %d cannot use %s: %v", phrase.Rank(all[0].Rank), name, all[0].Why)
	}
	t := trial.Trial{
		Ranks: child.Ranks, Log: child.Log, Labels: p.worldLabels(), IsRequired: isRequired,
		Stages:    []trial.Stage{{Do: lanes.open}, {Do: lanes.exchangePatterns}},
		Fallbacks: transport.Alternatives(provider) - 1 - lanes.firstAlternative,
		Undo:      lanes.close,
		Next: func(last trial.Objection) phrase.Phrase {
			return phrase.Of("the next kind of port is tried, because on rank %d, %v; %s names ports", phrase.Rank(last.Rank), last.Why, config.RDMAPorts)
		},
		Otherwise: func(all []trial.Objection) phrase.Phrase {
			if isRequired {
				return phrase.Of("%s=%s cannot run: %v", config.Net, name, all[0].Why)
			}
			return phrase.Of("nodes talk over TCP, which is slower, because %v; %s=tcp ends this warning", why(all), config.Net)
		},
	}
	objections, hasPassed, err := t.Run(c)
	switch {
	case err != nil:
		return false, err
	case !hasPassed:
		child.refuse(provider, t.Labels.Text(why(objections)))
		return false, nil
	case !isRequired:
		child.network.choice = coll.Choice{Name: name, Why: "every node has an " + provider.Capabilities().Hardware + ", and a trial exchange worked"}
	}
	child.Engine.SetTransports(lanes.transports, provider.Capabilities().Registers)
	child.useLink(plan.Link{}) // what was measured holds only for the base provider
	child.network.provider, lanes.transports = name, nil
	return true, nil
}

// worldLabels maps this communicator's ranks to the world ranks that the log shows.
func (p *Path) worldLabels() *phrase.Labels { return cmp.Or(p.Labels, &phrase.Labels{Ranks: p.IDs}) }

func (p *Path) refuse(provider transport.Provider, why string) {
	p.network.refused[provider.Capabilities().Name], p.network.alternative = why, 0
	p.fallBack(provider, why)
}

// trialLanes holds the lanes of a child that this rank leads, opened on the provider under trial.
type trialLanes struct {
	Child
	call             step.Call
	provider         transport.Provider
	firstAlternative int // the parent's alternative: the earlier ones have failed already
	channels         []transport.Channel
	transports       []inter.Transport
}

func (l *trialLanes) open(a *trial.Attempt) (err error) {
	if err := l.Engine.Node().Reserve(nil); err != nil { // a device pins its lanes' memory
		return err
	}
	l.network.alternative = l.firstAlternative + a.Way
	l.channels = l.placedChannels()
	l.transports, err = l.provider.Open(l.Group, l.channels, l.Log)
	return err
}

// exchangePatterns passes a pattern round each lane. All ranks take their lanes in the same order.
func (l *trialLanes) exchangePatterns(*trial.Attempt) (err error) {
	w := l.TrialWaiter(l.call)
	defer w.Moved()
	for i := 0; err == nil && i < len(l.channels); i++ {
		ranks := l.channels[i].Ranks
		me := slices.Index(ranks, l.Rank)
		err = l.provider.Trial(w, l.transports[i], ranks[(me+1)%len(ranks)], ranks[(me+len(ranks)-1)%len(ranks)])
	}
	return err
}

func (l *trialLanes) close() {
	closeAll(l.transports)
	l.transports = nil
}

func closeAll(transports []inter.Transport) {
	for _, unused := range transports {
		unused.Close()
	}
}

// placedChannels describes the lanes that this rank leads. Turn spreads the ranks of a NUMA node over its network devices.
func (p *Path) placedChannels() []transport.Channel {
	me, channels := p.Members[p.Rank], p.Engine.Channels()
	alike := p.RanksWhere(func(rank int) bool { return p.Members[rank].Node == me.Node && p.Members[rank].NUMA == me.NUMA })
	for i := range channels {
		channels[i].NUMA, channels[i].Turn = me.NUMA, slices.Index(alike, p.Rank)+i*len(alike)
		channels[i].Alternative = p.network.alternative
	}
	return channels
}

// TrialWaiter returns a Waiter for a trial stage. It sleeps on the child's bell, but ends if the parent's call c fails.
func (child Child) TrialWaiter(c step.Call) *wait.Waiter {
	return &wait.Waiter{Bell: child.Waiter.Bell, Goroutines: child.Waiter.Goroutines, Monitor: trial.Monitor(c, child.Ranks)}
}
