//go:build system

package startup

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// hydraOn has MPICH's or Intel MPI's launcher reach the test hosts.
var hydraOn = with("-launcher", "rsh", "-launcher-exec", os.Getenv("NETLAB")+"/on", "-iface", "eth0")

func mpich(t *testing.T) string { return testkit.NeedConda(t, "mpich") + "/bin/mpiexec" }

// twice calls Init again after Close, with rank 0 late.
var twice = with(sum, "-rounds=2", "-late=300ms")

func TestOpenMPI(t *testing.T) {
	mpirun := with(testkit.NeedConda(t, "openmpi")+"/bin/mpirun", "--allow-run-as-root", "--oversubscribe")
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	first, second := testkit.Start(t, nil, with(mpirun, "-n", 2, twice)...), testkit.Start(t, nil, with(mpirun, "-n", 2, twice)...)
	wantSums(t, first.Ends(0), 2, 2)
	wantSums(t, second.Ends(0), 2, 2)

	across := with(mpirun, "--mca", "plm_ssh_agent", "on", "--mca", "plm_ssh_no_tree_spawn", 1, "-H", "node0:2,node1:2", "-n", 4, "--map-by", "node")
	wantSums(t, testkit.MustRun(t, nil, with(across, "-x", "HIER_ADDR=node0:29400", twice)...), 2, 2, 2, 2)
	testkit.Start(t, nil, with(across, sum)...).Ends(1, "-x HIER_ADDR=HOST:PORT")
}

func TestMPICH(t *testing.T) {
	mpiexec := mpich(t)
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	for _, mode := range [][]string{nil, {"-pmi-port"}} {
		wantSums(t, testkit.MustRun(t, nil, with(mpiexec, mode, "-n", 1, twice)...), 1)
		wantSums(t, testkit.MustRun(t, nil, with(mpiexec, mode, "-n", 3, twice)...), 3, 3, 3)
		across := with(mpiexec, mode, hydraOn, "-hosts", "node1:2,node0:1", "-n", 3)
		wantSums(t, testkit.MustRun(t, nil, with(across, twice)...), 2, 2, 1)
		wantSums(t, testkit.MustRun(t, with("HIER_ADDR=node1:29400"), with(across, twice)...), 2, 2, 1)
	}
	output, _ := testkit.Run(t, with("HIER_TIMEOUT=4s"), with(mpiexec, "-n", 1, sum, ":", "-n", 1, "-env", "HIER_TOKEN", "other", sum)...)
	testkit.Contains(t, output, "has another key")
	wantSums(t, testkit.MustRun(t, nil, with(mpiexec, "-n", 1, run(t, "-n", 2, sum))...), 2, 2)
}

func TestIntelMPI(t *testing.T) {
	root := testkit.NeedConda(t, "intelmpi")
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	mpiexec, env := root+"/bin/mpiexec", with("I_MPI_ROOT="+root)
	wantSums(t, testkit.MustRun(t, env, with(mpiexec, "-n", 3, twice)...), 3, 3, 3)
	across := with(mpiexec, "-bootstrap", "rsh", "-bootstrap-exec", os.Getenv("NETLAB")+"/on", "-hosts", "node0,node1", "-ppn", 2, "-n", 4)
	wantSums(t, testkit.MustRun(t, env, with(across, twice)...), 2, 2, 2, 2)
}

// MVAPICH's mpirun_rsh is not packaged. MPICH's launcher speaks the same PMI, and a script sets the variables.
func TestMVAPICHsVariables(t *testing.T) {
	mpiexec := mpich(t)
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	script := with("sh", "-c", `export MV2_COMM_WORLD_RANK=$PMI_ID MV2_COMM_WORLD_SIZE=4; unset PMI_RANK PMI_SIZE $WITHOUT; exec "$@"`, "sh", sum)
	command := with(mpiexec, "-pmi-port", hydraOn, "-hosts", "node0:2,node1:2", "-n", 4, script)
	wantSums(t, testkit.MustRun(t, nil, command...), 2, 2, 2, 2)
	wantSums(t, testkit.MustRun(t, with("WITHOUT=PMI_PORT", "HIER_ADDR=node0:29400"), command...), 2, 2, 2, 2)
}

func TestTorchrun(t *testing.T) {
	torchrun := with(testkit.NeedConda(t, "pytorch")+"/bin/torchrun", "--no-python", "--nproc-per-node=2")
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	// The agent's store outlives the restart and the Close, and rank 0 is the last to come back.
	again := func() []string {
		return with("--max-restarts=3", sum, "-rounds=2", "-late=2s", "-fail-once", t.TempDir()+"/failed")
	}
	wantSums(t, testkit.MustRun(t, nil, with(torchrun, "--standalone", again())...), 2, 2)
	for _, flags := range [][]string{
		with("--master-addr=node0", twice),
		with("--rdzv-backend=c10d", "--rdzv-endpoint=node0:29401", "--rdzv-id=job", again()),
	} {
		wantSums(t, onTwoNodes(t, nil, torchrun, with("--nnodes=2", flags)), 2, 2, 2, 2)
	}
}

// onTwoNodes runs torchrun on two test hosts, and returns the output. Both must succeed.
func onTwoNodes(t *testing.T, env, torchrun, args []string) string {
	var agents testkit.Job
	for host := range 2 {
		agents = append(agents, testkit.Start(t, nil, testkit.On(host, env, with(torchrun, "--node-rank", host, args)...)...))
	}
	return agents.Ends(0)
}

// startSlurm makes the test hosts a cluster, and returns the environment of its commands.
func startSlurm(t *testing.T, nodes string) (env []string) {
	dir := testkit.SocketDir(t)
	env = with("SLURM_CONF=" + testkit.WriteFile(t, dir+"/slurm.conf", strings.ReplaceAll(`ClusterName=lab
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket=DIR/munge
StateSaveLocation=DIR
SlurmctldPidFile=DIR/ctld.pid
SlurmdSpoolDir=DIR/%n
SlurmdPidFile=DIR/%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
`+nodes+` CPUs=4
PartitionName=all Nodes=ALL Default=YES
`, "DIR", dir)))
	key := testkit.WriteFile(t, dir+"/key", strings.Repeat(dir, 8))
	testkit.Start(t, nil, "munged", "-F", "-f", "--key-file="+key, "--socket="+dir+"/munge", "--pid-file="+dir+"/munge.pid", "--seed-file="+dir+"/seed").Await("Created 2 work threads")
	testkit.Start(t, env, "slurmctld", "-D").Await("Running as primary")
	for host := range 2 {
		testkit.Start(t, nil, testkit.On(host, env, "slurmd", "-D")...)
	}
	eventually(t, "both nodes are idle", func() bool {
		output, _ := testkit.Run(t, env, "sinfo", "-h", "-o", "%D %T")
		return output == "2 idle\n"
	})
	return env
}

func TestSlurm(t *testing.T) {
	testkit.NeedProgram(t, "slurmctld", "slurm-wlm")
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	env := startSlurm(t, "NodeName=node[0-1]")
	for _, mpi := range []string{"--mpi=none", "--mpi=pmi2"} {
		wantSums(t, testkit.MustRun(t, env, with("srun", mpi, "-N1", "-n3", twice)...), 3, 3, 3)
		wantSums(t, testkit.MustRun(t, env, with("srun", mpi, "-N2", "-n3", "--distribution=cyclic", twice)...), 2, 1, 2)
	}
	testkit.Contains(t, testkit.MustRun(t, env, "srun", "-N2", hiercoll(t), "doctor"), "each of 2 nodes reaches every other")

	// A batch script is no rank, and its steps are jobs of their own.
	log, program := t.TempDir()+"/log", strings.Join(sum, " ")
	testkit.MustRun(t, env, "sbatch", "--wait", "-N2", "-n4", "-o", log, "--wrap", program+" && srun --ntasks-per-node=2 "+program)
	output, _ := os.ReadFile(log)
	wantSums(t, string(output), 1)
	wantSums(t, string(output), 2, 2, 2, 2)
}

// No cluster runs here. Each host plays a pod of the example's manifest, and rank 0's name appears late.
func TestKubernetesManifest(t *testing.T) {
	if !testkit.InNetlab(t, 4, "none") {
		return
	}
	manifest := testkit.ReadFile(t, testkit.Path("examples", "kubernetes", "job.yaml"))
	testkit.Contains(t, manifest, "completionMode: Indexed", "completions: 4", "subdomain: allreduce", "publishNotReadyAddresses: true")
	env := with("HIER_TOKEN=secret", "HIER_TIMEOUT=8s")
	for _, match := range regexp.MustCompile(`- name: (HIER_\w+)\n +value: "?([^"\s]+)`).FindAllStringSubmatch(manifest, -1) {
		env = append(env, match[1]+"="+match[2])
	}
	var pods testkit.Job
	for index := range 4 {
		pods = append(pods, testkit.Start(t, nil, testkit.On(index, with(env, fmt.Sprint("JOB_COMPLETION_INDEX=", index)), sum...)...))
	}
	pods[3].Await("lookup allreduce-0.allreduce")
	testkit.ShellOn(t, 0, "echo 198.18.0.1 allreduce-0.allreduce >>$NETLAB/hosts")
	wantSums(t, pods.Ends(0), 1, 1, 1, 1)
}
