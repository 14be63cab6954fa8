package launchenv

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/config"
)

const (
	byTorchrun = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=fd00::1 MASTER_PORT=29500 "
	byOpenMPI  = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=job "
	bySlurm    = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[08-11] "
)

func lookUp(environ string) func(string) string {
	return func(name string) (value string) {
		for variable := range strings.FieldsSeq(environ) {
			if text, found := strings.CutPrefix(variable, name+"="); found {
				value = text
			}
		}
		return value
	}
}

func detected(t *testing.T, environ string) string {
	settings, err := config.Load(nil, strings.Fields(environ))
	if err != nil {
		t.Fatal(err)
	}
	l, err := Detect(t.Context(), &settings.Values, nil, lookUp(environ))
	if err != nil {
		return err.Error()
	}
	return fmt.Sprintf("%s %d/%d at %s, store %t", l.Launcher, l.Rank, l.Size, l.Addr, l.Store != nil)
}

func TestDetect(t *testing.T) {
	for _, c := range [][2]string{
		{"", `^ 0/1`},
		{"SLURM_PROCID=0 SLURM_NTASKS=4", `^ 0/1`},
		{"JOB_COMPLETION_INDEX=3", `^ 0/1`},
		{"RANK=1 WORLD_SIZE=2", `^ 0/1`},
		{byTorchrun + byOpenMPI + bySlurm + "HIER_RANK=0 HIER_SIZE=2 HIER_ADDR=a:1", `HIER_RANK 0/2 at a:1`},
		{byTorchrun + byOpenMPI + bySlurm, `torchrun 1/4 at \[fd00::1\]:29500, store false`},
		{byTorchrun + "TORCHELASTIC_USE_AGENT_STORE=True", `torchrun 1/4 at , store true`},
		{byOpenMPI + bySlurm + "OMPI_COMM_WORLD_LOCAL_SIZE=3", `mpirun 2/3 at @hiercoll-`},
		{byOpenMPI + "HIER_ADDR=a:1", `mpirun 2/3 at a:1`},
		{bySlurm + "PMI_RANK=5 PMI_SIZE=8", `srun 5/8 at n08:2\d{4},`},
		{bySlurm + "SLURM_STEP_NUM_NODES=1", `srun 5/8 at @hiercoll-`},
		{bySlurm + "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 HIER_ADDR=a:1", `srun 5/8 at a:1`},
		{"MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 HIER_ADDR=a:1", `mpirun_rsh 1/2 at a:1`},
		{"JOB_COMPLETION_INDEX=3 HIER_SIZE=4 HIER_ADDR=a:1", `Kubernetes 3/4 at a:1`},

		{byOpenMPI, "add `-x HIER_ADDR"},
		{byOpenMPI + "HIER_SIZE=2", `HIER_SIZE=2 but mpirun started 3`},
		{byTorchrun + "RANK=one", `RANK="one" is not a whole number`},
		{byTorchrun + "WORLD_SIZE=20000", `the limit is 16384`},
		{bySlurm + "SLURM_STEP_NODELIST=n[", `not a list of nodes; set HIER_ADDR`},
		{"HIER_RANK=2 HIER_SIZE=2", `rank 2 in a job of 2`},
		{"HIER_RANK=0", `HIER_SIZE is not set`},
		{"HIER_RANK=0 HIER_SIZE=2", `HIER_ADDR is not set`},
		{"HIER_SIZE=2", `HIER_RANK is not`},
		{"JOB_COMPLETION_INDEX=3 HIER_ADDR=a:1", `HIER_SIZE is not set`},
		{"PMI_FD=999999 PMI_RANK=0 PMI_SIZE=2", `PMI_FD=999999.*to do without it`},
	} {
		if got := detected(t, c[0]); !regexp.MustCompile(c[1]).MatchString(got) {
			t.Errorf("%s: got %q, want %q", c[0], got, c[1])
		}
		if want := c[1] != `^ 0/1`; Present(lookUp(c[0])) != want && !strings.HasPrefix(c[0], "JOB_COMPLETION_INDEX=3 HIER_ADDR") {
			t.Errorf("%s: Present is not %t", c[0], want)
		}
	}
}

func TestSlurmStepsDoNotShareAnAddress(t *testing.T) {
	for _, nodes := range []string{"SLURM_STEP_NUM_NODES=1 ", "SLURM_STEP_NUM_NODES=2 "} {
		if first := detected(t, bySlurm+nodes); first == detected(t, bySlurm+nodes+"SLURM_STEP_ID=1") {
			t.Error(first)
		}
	}
}

var firstHosts = map[string]string{
	"a": "a", "a,b": "a", "node[001,007-015],x": "node001", "r[1-2]n[03-4].lab": "r1n03.lab", "gpu-a,gpu[1-2]": "gpu-a",
	"": "", "n[": "", "n[]": "", "n[a]": "", "n[1": "", ",a": "", "a b": "", "a:1": "",
}

func TestFirstHost(t *testing.T) {
	for list, want := range firstHosts {
		if got, err := FirstHost(list); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v", list, got, err)
		}
	}
}

func FuzzFirstHost(f *testing.F) {
	for list := range firstHosts {
		f.Add(list)
	}
	name := regexp.MustCompile(`^[\w.-]+$`)
	f.Fuzz(func(t *testing.T, list string) {
		if host, err := FirstHost(list); err == nil && !name.MatchString(host) {
			t.Errorf("%q is no name", host)
		}
	})
}
