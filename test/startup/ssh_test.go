//go:build system

package startup

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// startSSH runs sshd on some test hosts, and returns the flag by which `hiercoll run` logs in to them.
func startSSH(t *testing.T, hosts int) (flag string) {
	sshd, dir := testkit.NeedProgram(t, "sshd", "openssh-server"), t.TempDir()
	testkit.MustRun(t, nil, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", dir+"/key")
	public, _ := os.ReadFile(dir + "/key.pub")
	testkit.WriteFile(t, dir+"/known", "* "+string(public))
	fill := strings.NewReplacer("DIR", dir).Replace
	server := testkit.WriteFile(t, dir+"/sshd", fill("HostKey DIR/key\nAuthorizedKeysFile DIR/key.pub\nStrictModes no\nPidFile none\nForceCommand echo a login script; printf 'says hello'; eval \"$SSH_ORIGINAL_COMMAND\"\nSetEnv HOME=DIR\n"))
	client := testkit.WriteFile(t, dir+"/ssh config", fill("IdentityFile DIR/key\nUserKnownHostsFile DIR/known\nRequestTTY force\nHost alias\nHostName 198.18.0.2\n"))
	for host := range hosts {
		// sshd insists on its folder under /run, which must not outlast the test.
		script := `mount -t tmpfs run /run && mkdir /run/sshd && exec "$@"`
		testkit.Start(t, nil, testkit.On(host, nil, "unshare", "--mount", "sh", "-c", script, "sh", sshd, "-De", "-f", server)...).Await("Server listening")
	}
	return "--ssh=ssh -F '" + client + "'"
}

func TestRunOverSSH(t *testing.T) {
	hiercoll(t)
	testkit.Build(t, "examples/train")
	if !testkit.InNetlab(t, 3, "none") {
		return
	}
	ssh := startSSH(t, 3)
	t.Run("hosts", func(t *testing.T) {
		wantSums(t, testkit.MustRun(t, nil, run(t, ssh, "-H", "alias:2,root@node2:1,localhost", sum)...), 2, 2, 1, 1)
		wantSums(t, testkit.MustRun(t, nil, run(t, ssh, "-H", "localhost,node1", sum)...), 1, 1)
		hostfile := testkit.WriteFile(t, t.TempDir()+"/hosts", "# the cluster\r\nNODE1 slots=2\r\n\r\nnode2:4\r\n")
		wantSums(t, testkit.MustRun(t, nil, run(t, ssh, "--hostfile", hostfile, "-n", 3, sum)...), 2, 2, 1)
		testkit.Contains(t, testkit.MustRun(t, nil, hiercoll(t), "doctor", ssh, "-H", "node1,node2"), "node2 (1 rank)", "reaches every other")
	})
	t.Run("arguments and settings", func(t *testing.T) {
		wantWordsKept(t, ssh, "-H", "node1")
		env := with("HIER_LEADERS=2", "HIER_CONFIG="+testkit.WriteFile(t, t.TempDir()+"/settings", "HIER_CHUNK=4096\n"), "MINE=a 'b'")
		output := testkit.MustRun(t, env, run(t, ssh, "-H", "node1", "--shm", "off", "-x", "MINE", "env")...)
		testkit.Contains(t, output, "HIER_LEADERS=2\n", "HIER_CHUNK=4", "HIER_SHM=off\n", "MINE=a 'b'\n", "a login script")
	})
	t.Run("a package is built here", func(t *testing.T) {
		source := t.TempDir()
		testkit.WriteFile(t, source+"/go.mod", "module hello\n")
		testkit.WriteFile(t, source+"/main.go", "package main\nfunc main() { println(\"built\") }")
		if output := testkit.MustRun(t, nil, run(t, ssh, "-H", "node1,node2", source)...); strings.Count(output, "built\n") != 2 {
			t.Error(output)
		}
	})
	t.Run("restart", func(t *testing.T) {
		output := testkit.MustRun(t, nil, run(t, ssh, "-H", "node1,node2", "--max-restarts", 1, sum, "-fail-once", t.TempDir()+"/failed")...)
		testkit.Contains(t, output, "rank 1 exited with status 7", "restart 1 of 1")
		wantSums(t, output, 1, 1)
	})
	t.Run("replacements", func(t *testing.T) {
		job := testkit.Start(t, nil, run(t, ssh, "-H", "node1,node2:2,localhost", "--min-ranks", 2, "--max-replacements", 1, "sh", "-c",
			`echo "$HIER_RANK is $$ under $PPID."; exec "$@"`, "sh", testkit.Build(t, "examples/train"), "--epochs", 40)...)
		kill := func(pattern string) {
			pid, _ := strconv.Atoi(regexp.MustCompile(pattern).FindStringSubmatch(job.Output())[1])
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		job.Await("step 50 ")
		kill(`0 is \d+ under (\d+)`) // the agent, and so rank 0 and its host
		job.Await("the ranks are [1 2 3]")
		kill(`3 is (\d+)`) // its replacement finds no member on its own host
		job.Await("the ranks are [1 2 4]")
		job.Ends(0, "rank 0 was lost with host node1; the job goes on with 3 of 4", "starting replacement 1 of 1", "on 3 rank(s)")
	})
	t.Run("signals", func(t *testing.T) {
		for signal, status := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGKILL: -1} {
			job := testkit.Start(t, nil, run(t, ssh, "-H", "node1:2,node2", wrapped)...)
			pids := pidsOf(t, job, 3)
			wantTokenHidden(t, pids[0])
			job.Signal(signal)
			job.Ends(status)
			wantGone(t, pids)
		}
	})
	t.Run("a killed agent", func(t *testing.T) {
		job := testkit.Start(t, nil, run(t, ssh, "-H", "node1,node2", "sh", "-c", `echo "; pid $PPID"; sleep 1000`)...)
		agents := pidsOf(t, job, 2)
		pid, _ := strconv.Atoi(agents[0])
		_ = syscall.Kill(pid, syscall.SIGKILL)
		job.Ends(1, "lost or could not reach host node")
		wantGone(t, agents)
	})
	t.Run("bad hosts", func(t *testing.T) {
		testkit.Start(t, nil, run(t, ssh, "-H", "node1,nowhere", sum)...).Ends(1, "could not reach host nowhere")
		testkit.Start(t, nil, run(t, ssh, "-H", "node1", "--agent", "/no such", sum)...).Ends(1, "/no such there")
	})
}

// By itself, ssh would give up after 30 s.
func TestAJobOverSSHOutlastsAnOutage(t *testing.T) {
	hiercoll(t)
	if t.Parallel(); !testkit.InNetlab(t, 2, "none") {
		return
	}
	job := testkit.Start(t, nil, run(t, startSSH(t, 2), "-H", "localhost:2,node1:2", sum, "-rounds", 2, "-late", "3s")...)
	time.Sleep(2 * time.Second)
	testkit.Filter(t, 0, "iifname eth0 drop")
	time.Sleep(45 * time.Second)
	testkit.Heal(t, 0)
	wantSums(t, job.Ends(0), 2, 2, 2, 2)
}

func wantTokenHidden(t *testing.T, pid string) {
	t.Helper()
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%s/environ", pid))
	_, token, _ := strings.Cut(string(environ), "HIER_TOKEN=")
	token, _, _ = strings.Cut(token, "\x00")
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline") // netlab's own processes
	for _, path := range paths {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), token) {
			t.Errorf("the token %q is in %q", token, line)
		}
	}
}
