package main

import (
	"crypto/rand"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// A contender is one library, with one set of options, to time in the scenario.
type contender struct {
	name    string
	role    role
	command []string
}

type role int

const (
	peer role = iota
	ours
	inPyTorch // ours, which is measured against Gloo alone
	bareLoop  // benchmarks/peers/bare.c, which shows what the hardware allows
	limit     // the wire floor
)

// The contenders whose buffers are shared have this after their names.
const withAlloc = ", Alloc"

const hiercoll, cLoop, gloo = "hiercoll", "C loop", "Gloo"

func (r *race) tool(elements ...string) string {
	return filepath.Join(r.tools, filepath.Join(elements...))
}

func (r *race) hosts() string {
	var hosts []string
	for node, ranks := range r.ranksByNode {
		hosts = append(hosts, fmt.Sprintf("node%d:%d", node, ranks))
	}
	return strings.Join(hosts, ",")
}

func (r *race) oversubscribed() bool { return r.ranks > runtime.NumCPU() }

// outOfPlace is true of the calls that programs make with two buffers.
func (r *race) outOfPlace() bool {
	return slices.Contains([]string{"gather", "alltoall", "pingpong"}, r.collective)
}

// placement is the flags with which hiercoll starts ranks on the scenario's hosts.
func (r *race) placement() []string {
	if r.rate == "" {
		return []string{"--ranks", strconv.Itoa(r.ranks)}
	}
	return []string{"--ssh", "on", "-H", r.hosts()}
}

// bench is the command that times hiercoll. `hiercoll bench` takes one count of calls for all sizes,
// so on shaped links it runs once for each count. The words that follow this command go to each run.
func (r *race) bench() []string {
	var groups []string
	previous := -1
	for _, size := range r.sizes {
		calls := r.againstFloor // 0 leaves it to bench.Iterations
		if r.isShaped() {
			calls = r.calls(size)
		}
		if calls == previous {
			groups[len(groups)-1] += fmt.Sprintf(",%d", size)
		} else {
			groups = append(groups, fmt.Sprintf(`"$@" -n %d --sizes %d`, calls, size))
		}
		previous = calls
	}
	return slices.Concat([]string{"bash", "-ec", strings.Join(groups, "; "), "bash",
		r.tool("hiercoll"), "bench", r.collective, "-d", r.datatype, "--in-place=" + strconv.FormatBool(!r.outOfPlace()), "--json", "-", "-w", strconv.Itoa(r.warmups())}, r.placement())
}

// arguments are those of the programs in benchmarks/peers.
func (r *race) arguments(calls func(size int) int) []string {
	args := []string{r.collective, r.datatype, strconv.Itoa(r.warmups())}
	for _, size := range r.sizes {
		args = append(args, fmt.Sprintf("%d:%d", size, calls(size)))
	}
	return args
}

func (r *race) contenders() []contender {
	command := r.bench()
	all := []contender{{hiercoll, ours, command}}
	if r.variants != nil {
		all = nil
	}
	for _, setting := range r.variants {
		all = append(all, contender{setting, ours, slices.Concat([]string{"env", setting}, command)})
	}
	if r.againstFloor > 0 && r.fixedCollective == "" {
		return all
	}
	args := r.arguments(r.calls)
	if r.preloadInto != "" {
		return r.withAndWithoutPreload(r.preloadInto, args)
	}
	hasCores := r.rate == "" && !r.oversubscribed()
	if hasCores && !r.outOfPlace() {
		all = append(all, contender{hiercoll + withAlloc, ours, append(slices.Clone(command), "--alloc")})
	}
	if hasCores && r.ranks == 2 && r.datatype == "float32" && !slices.Contains([]string{"reduce", "reducescatter", "barrier"}, r.collective) {
		all = append(all, contender{cLoop, bareLoop, slices.Concat([]string{r.tool("bare"), "private"}, args)})
		if r.collective == "allreduce" {
			all = append(all, contender{cLoop + withAlloc, bareLoop, slices.Concat([]string{r.tool("bare"), "shared"}, args)})
		}
	}
	if r.isSweep {
		all = append(all, r.withAndWithoutPreload("Open MPI", args)[0], contender{"PyTorch with " + hiercoll, inPyTorch, r.pyTorch("hier")})
	}
	for _, c := range slices.Concat(r.openMPI(), r.mpich()) {
		if r.only == nil || r.only.MatchString(c.name) {
			all = append(all, contender{c.name, peer, slices.Concat(c.command, args)})
		}
	}
	if r.only == nil || r.only.MatchString(gloo) || r.isSweep {
		all = append(all, contender{gloo, peer, r.pyTorch("gloo")})
	}
	return all
}

func (r *race) withAndWithoutPreload(mpi string, args []string) []contender {
	peers := slices.Concat(r.openMPI(), r.mpich())
	plain := peers[slices.IndexFunc(peers, func(c contender) bool { return c.name == mpi })].command
	launcher, program := plain[:len(plain)-1], plain[len(plain)-1]
	library := strings.TrimSuffix(program, "-bench") + "-preload.so"
	return []contender{
		{mpi + " with " + hiercoll, ours, slices.Concat(launcher, []string{"env", "LD_PRELOAD=" + library, program}, args)},
		{mpi, peer, slices.Concat(plain, args)},
	}
}

func (r *race) openMPI() []contender {
	start := []string{r.tool("openmpi", "bin", "mpirun"), "--allow-run-as-root", "-n", strconv.Itoa(r.ranks)}
	add := func(words string) { start = append(start, strings.Fields(words)...) }
	if r.rate != "" {
		add("--mca plm_ssh_agent on --mca plm_ssh_no_tree_spawn 1 -H " + r.hosts())
	}
	if r.oversubscribed() {
		add("--oversubscribe --mca mpi_yield_when_idle 1")
	}
	if r.oversubscribed() || r.rate != "" {
		add("--bind-to none")
	}
	variant := func(name, words string) contender {
		return contender{name: name, command: slices.Concat(start, strings.Fields(words), []string{r.tool("openmpi-bench")})}
	}
	const ob1 = "--mca pml ob1 --mca btl self,sm,tcp "
	variants := []contender{variant("Open MPI", ob1)}
	if r.isShaped() && r.ranks == len(r.ranksByNode) { // with one rank a host, HAN has no hierarchy to use
		return variants
	}
	if r.rate != "" { // HAN works only between nodes, and coll/sm only on one
		variants = append(variants, variant("Open MPI HAN", ob1+"--mca coll_han_priority 100"), variant("Open MPI flat", ob1+"--mca coll ^han"))
	} else {
		variants = append(variants, variant("Open MPI coll/sm", ob1+"--mca coll_sm_priority 100"))
	}
	if !r.oversubscribed() { // UCX spins without yielding
		variants = append(variants, variant("UCC",
			"--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"))
	}
	return variants
}

func (r *race) mpich() []contender {
	ranks := strconv.Itoa(r.ranks)
	switch {
	case r.oversubscribed() && !r.isShaped(): // both spin without yielding, which matters less on a slow link
		return nil
	case r.rate != "":
		return []contender{{name: "MPICH", command: []string{r.tool("mpich", "bin", "mpiexec"),
			"-launcher", "rsh", "-launcher-exec", "/run/netlab/on", "-hosts", r.hosts(), "-n", ranks, r.tool("mpich-bench")}}}
	}
	return []contender{
		{name: "MPICH", command: []string{r.tool("mpich", "bin", "mpiexec"), "-bind-to", "core", "-n", ranks, r.tool("mpich-bench")}},
		{name: "Intel MPI", command: []string{"env", "I_MPI_ROOT=" + r.tool("intelmpi"), "I_MPI_FABRICS=shm",
			r.tool("intelmpi", "bin", "mpiexec.hydra"), "-n", ranks, r.tool("intelmpi-bench")}},
	}
}

// pyTorch is the command that times a backend of torch.distributed.
func (r *race) pyTorch(backend string) []string {
	iface := "eth0"
	if r.rate == "" {
		iface = "lo"
	}
	return slices.Concat([]string{r.tool("hiercoll"), "run"}, r.placement(), []string{
		"-x", "GLOO_SOCKET_IFNAME=" + iface, "-x", "PYTHONPATH=" + r.tool("site"), r.tool("pytorch", "bin", "python"), r.tool("pytorch.py"), backend, r.tool("store-" + rand.Text()),
	}, r.arguments(r.pyTorchCalls))
}
