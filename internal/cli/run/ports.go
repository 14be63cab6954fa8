package run

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/ports"
)

// PortsFlag is the flag of AgentCommand that holds a portRequest, as JSON. It is no command on the input, because the agent speaks first.
const PortsFlag = "ports"

// noPort stands in an agent's first event for a port that the job does not need.
const noPort = -1

// A portRequest tells an agent which ports to pick. A small range has none to spare for those that the job does not need.
type portRequest struct {
	Pool             ports.Pool
	ForRoot, ForJoin bool
}

// agentArgs returns the arguments of the agent on a host.
func (j *Job) agentArgs(index int) []string {
	settings, _ := config.Load(nil, j.Env) // -x may give the range too; the ranks report a bad value
	if settings.Ports.Len() == 0 {
		return []string{AgentCommand}
	}
	text, _ := json.Marshal(portRequest{ // plain data cannot fail
		Pool:    ports.Pool{Range: settings.Ports, Except: ports.Of(j.Addr)},
		ForRoot: len(j.Hosts) > 1 && index == 0 && j.Addr == "",
		ForJoin: len(j.Hosts) > 1 && j.MaxReplacements > 0,
	})
	return []string{AgentCommand, "--" + PortsFlag, string(text)}
}

// pickPorts returns the agent's first event. Its ports are not bound, so that ranks can bind them, but stay claimed until release.
func pickPorts(flag string) (greeting event, release func(), err error) {
	var claims []*ports.Claim
	release = func() {
		for _, claim := range claims {
			claim.Release()
		}
	}
	var request portRequest
	if flag == "" {
		own, _ := config.Load(nil, os.Environ()) // the ranks inherit this environment, and report a bad value
		request = portRequest{Pool: ports.Pool{Range: own.Ports}, ForRoot: true, ForJoin: true}
	} else if err := json.Unmarshal([]byte(flag), &request); err != nil {
		return greeting, release, fmt.Errorf("--%s: %w; use the same version of hiercoll on all hosts", PortsFlag, err)
	}
	pick := func(isNeeded bool) (int, error) {
		if !isNeeded {
			return noPort, nil
		}
		server, claim, err := request.Pool.Listen("")
		if err != nil {
			return 0, err
		}
		defer server.Close()
		claims = append(claims, claim)
		return int(ports.Of(server.Addr().String())), nil
	}
	if greeting.Port, err = pick(request.ForRoot); err == nil {
		greeting.JoinPort, err = pick(request.ForJoin)
	}
	greeting.IP = loginIP()
	return greeting, release, err
}
