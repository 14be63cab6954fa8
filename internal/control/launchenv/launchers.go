package launchenv

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
)

// A launcher is recognised by its environment variables: one for the rank, and usually one for the job's size.
type launcher struct {
	name, rank, size string
	needs            []string // other variables that must be set too
	read             func(context.Context, *config.Config, *environment) Launch
}

// launchers lists the most informative first, since one launcher may also set the variables of others.
var launchers = []launcher{
	{config.Rank, config.Rank, config.Size, nil, byHand},
	{"torchrun", "RANK", "WORLD_SIZE", []string{"WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}, torchrun},
	{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", nil, openMPI},
	{"PMI", "PMI_RANK", "PMI_SIZE", []string{"PMI_FD"}, pmiLaunch},
	{"PMI", "PMI_ID", "", []string{"PMI_PORT"}, pmiLaunch},
	{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", []string{"SLURM_STEP_NUM_TASKS"}, slurm}, // a batch script has only SLURM_PROCID
	numbering("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
	numbering("PMI", "PMI_RANK", "PMI_SIZE"),
	numbering("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
	numbering("RANK", "RANK", "WORLD_SIZE", "WORLD_SIZE"),
	numbering("PALS_RANKID", "PALS_RANKID", ""),
	numbering("ALPS_APP_PE", "ALPS_APP_PE", ""),
	numbering("PMIX_RANK", "PMIX_RANK", ""),
}

// numbering describes a launcher that only numbers its ranks. The user must set HIER_ADDR, and HIER_SIZE if the launcher gives no size.
func numbering(name, rank, size string, needs ...string) launcher {
	return launcher{name, rank, size, needs, func(_ context.Context, settings *config.Config, e *environment) Launch {
		l := Launch{Launcher: name, Rank: e.number(rank), Size: settings.Size}
		if e.has(size) {
			l.Size = e.number(size)
		} else if l.Size == 1 { // each process is to run alone
			l.Rank = 0
		}
		return l
	}}
}

func byHand(_ context.Context, settings *config.Config, _ *environment) Launch {
	_, isFromRun := settings.Given[config.Restarts]
	return Launch{Launcher: config.Rank, Rank: settings.Rank, Size: settings.Size, HostsAreUp: isFromRun}
}

func torchrun(_ context.Context, _ *config.Config, e *environment) Launch {
	l := Launch{Launcher: "torchrun", Rank: e.number("RANK"), Size: e.number("WORLD_SIZE")}
	l.Job = e.get("TORCHELASTIC_RUN_ID") // not the count of restarts: each node's agent keeps its own
	l.takeTorchsNetwork(e)
	address := net.JoinHostPort(l.Near, e.get("MASTER_PORT"))
	if strings.EqualFold(e.get("TORCHELASTIC_USE_AGENT_STORE"), "true") {
		l.Store = &torchStore{address: address, job: l.Job, publishes: l.Rank == 0}
	} else {
		l.Addr = address
	}
	return l
}

func (l *Launch) takeTorchsNetwork(e *environment) {
	l.Near, l.Interface = strings.Trim(e.get("MASTER_ADDR"), "[]"), "GLOO_SOCKET_IFNAME"
}

func openMPI(_ context.Context, _ *config.Config, e *environment) Launch {
	l := Launch{Launcher: "mpirun", Rank: e.number("OMPI_COMM_WORLD_RANK"), Size: e.number("OMPI_COMM_WORLD_SIZE"), HostsAreUp: true}
	l.Job, l.Interface = e.get("PMIX_NAMESPACE"), "OMPI_MCA_btl_tcp_if_include"
	if l.Job != "" && e.get("OMPI_COMM_WORLD_LOCAL_SIZE") == e.get("OMPI_COMM_WORLD_SIZE") {
		l.Addr = localAddress(l.Job + e.get("PMIX_SERVER_TMPDIR"))
	}
	return l
}

// Slurm's jobs get a port below Linux's ephemeral range and Kubernetes' node ports.
const firstSlurmPort, slurmPorts = 20000, 10000

// maxSearchedNodes bounds the nodes on which a rank looks for rank 0.
const maxSearchedNodes = 256

// maxSearchedPorts bounds the ports of HIER_PORTS on which it looks.
const maxSearchedPorts = 16

func slurm(ctx context.Context, settings *config.Config, e *environment) Launch {
	l := Launch{Launcher: "srun", Rank: e.number("SLURM_PROCID"), Size: e.number("SLURM_STEP_NUM_TASKS"), HostsAreUp: true}
	l.Job = e.get("SLURM_JOB_ID") + "." + e.get("SLURM_STEP_ID")
	if e.get("SLURM_STEP_NUM_NODES") == "1" || settings.Addr != "" {
		l.Addr = localAddress("slurm" + l.Job)
		return l
	}
	hosts, err := Hosts(e.get("SLURM_STEP_NODELIST"), maxSearchedNodes+1)
	switch {
	case err != nil:
		err = fmt.Errorf("SLURM_STEP_NODELIST: %w", err)
	case !strings.HasPrefix(e.get("SLURM_DISTRIBUTION"), "arbitrary"):
		hosts = hosts[:1]
	case len(hosts) > maxSearchedNodes:
		err = fmt.Errorf("with -m arbitrary, Slurm does not say which of over %d nodes has rank 0", maxSearchedNodes)
	}
	// Check that rank 0's node name resolves. The other ranks would fail when they dial, but rank 0 would just keep waiting for them.
	if own, _ := os.Hostname(); err == nil && l.Rank == 0 && e.has("SLURMD_NODENAME") && e.get("SLURMD_NODENAME") != own {
		if _, err = net.DefaultResolver.LookupHost(ctx, e.get("SLURMD_NODENAME")); err != nil {
			err = fmt.Errorf("the name that Slurm has for rank 0's host, %s, is not a host name: %w", own, err)
		}
	}
	if err != nil {
		e.err = cmp.Or(e.err, fmt.Errorf("%w; set %s to rank 0's host and a free port, or use srun --mpi=pmi2", err, config.Addr))
		return l
	}
	hash := sha256.Sum256([]byte(l.Job))
	seed := binary.BigEndian.Uint32(hash[:])
	ports := []uint16{uint16(firstSlurmPort + seed%slurmPorts)}
	if settings.Ports.Len() > 0 {
		ports = spreadOver(settings.Ports, seed)
		l.RootPorts = ports
	}
	var addresses []string
	for _, port := range ports {
		for _, host := range hosts {
			addresses = append(addresses, net.JoinHostPort(host, strconv.Itoa(int(port))))
		}
	}
	l.Addr, l.Elsewhere = addresses[0], addresses[1:]
	return l
}

// spreadOver derives several ports from a seed, since in a small range another job may well have the first.
func spreadOver(r config.PortRange, seed uint32) []uint16 {
	ports := make([]uint16, min(r.Len(), maxSearchedPorts))
	for i := range ports {
		ports[i] = r.At(int(seed%uint32(r.Len())) + i*r.Len()/len(ports))
	}
	return ports
}

func localAddress(job string) string {
	hash := sha256.Sum256([]byte(job))
	return fmt.Sprintf("@hiercoll-%x", hash[:12])
}
