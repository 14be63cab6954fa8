package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/inter/verbs"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/topo"
)

// checkRDMA lists the ports. On each one that a job would use, it registers as much memory as a leader does.
func checkRDMA(settings *config.Config) Finding {
	const check = "RDMA"
	var all []string
	if machine, err := topo.Read("/"); err == nil {
		for _, port := range machine.Ports {
			all = append(all, fmt.Sprintf("%v is %s (%s, %g Gbit/s)", port, port.State, port.Link, port.Gbps))
		}
	}
	seen := func(text string) string { return strings.Join(append(all, text), "; ") }
	switch {
	case settings.Net == "tcp" || settings.Net == config.NetMPI:
		return Finding{check, OK, seen(config.Net + " is " + settings.Net), ""}
	case settings.Encrypt == config.On:
		return Finding{check, OK, seen(config.Encrypt + " is on, so nodes talk over TCP"), ""}
	case settings.Net == "auto" && len(all) == 0:
		return Finding{check, OK, "there is no device, so nodes talk over TCP", ""}
	}
	used, err := probePorts(&settings.Values)
	switch {
	case err == nil:
		return Finding{check, OK, seen("verbs would use " + strings.Join(used, ", ")), ""}
	case settings.Net == "verbs":
		return Finding{check, Fail, seen(err.Error()), "do that, or unset " + config.Net}
	}
	return Finding{check, Warn, seen("nodes will talk over TCP: " + err.Error()), "do that, or set " + config.Net + "=tcp"}
}

// checkTransport warns if a job uses TCP although this machine has an active RDMA port and HIER_NET is auto.
func checkTransport(used hier.Choice, settings *config.Config) Finding {
	found := Finding{"transport", OK, used.Name + ": " + used.Why, ""}
	machine, err := topo.Read("/")
	if err == nil && used.Name == "tcp" && settings.Net == "auto" && settings.Encrypt != config.On && slices.ContainsFunc(machine.Ports, topo.Port.IsActive) {
		found.Verdict, found.Fix = Warn, "give every node a port that reaches the others, or set "+config.Net+"=tcp"
	}
	return found
}

func probePorts(settings *config.Values) (used []string, err error) {
	kinds, err := verbs.FindKinds(settings)
	if err != nil {
		return nil, err
	}
	for _, port := range kinds[0] {
		if err := verbs.Probe(port); err != nil {
			return nil, err
		}
		used = append(used, port.String())
	}
	return used, nil
}
