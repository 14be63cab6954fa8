package testkit

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// InNetlab reports whether the test is running on node0 of some test hosts, whose
// links have a rate such as "1gbit" or "none". If not, it runs the test again
// there, and the caller must return.
func InNetlab(t *testing.T, hosts int, rate string) bool {
	t.Helper()
	if os.Getenv("NETLAB") != "" {
		return true
	}
	Need(t, os.Geteuid() == 0, "root, to make network namespaces")
	NeedProgram(t, "ip", "iproute2")
	var pattern []string
	for name := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(name)+"$")
	}
	args := append([]string{strconv.Itoa(hosts), rate, self()}, os.Args[1:]...)
	args = append(args, "-test.v=true", "-test.count=1", "-test.testlogfile=", "-test.run="+strings.Join(pattern, "/"))
	cmd := exec.CommandContext(t.Context(), Path("scripts", "netlab"), args...)
	output, err := cmd.CombinedOutput()
	t.Log("\n" + string(output))
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Errorf("under netlab: %v", err)
	}
	return false
}

// Host is the name of a node's test host.
func Host(node int) string { return "node" + strconv.Itoa(node) }

// On returns the command that runs another, with env, on a node's test host. The process is that command's own.
func On(node int, env []string, command ...string) []string {
	target, _ := os.ReadFile(os.Getenv("NETLAB") + "/" + Host(node)) // nsenter fails and says so
	dir, _ := os.Getwd()
	return slices.Concat([]string{"nsenter", "--target", strings.TrimSpace(string(target)), "--net", "--uts", "--mount", "--ipc", "env", "-C", dir}, env, command)
}

// ShellOn runs a script that has to succeed on a node's test host, and returns its output.
func ShellOn(t testing.TB, node int, script string) string {
	t.Helper()
	return MustRun(t, nil, On(node, nil, "sh", "-ec", script)...)
}

// Filter applies a rule of nftables to the IPv4 packets that a node's test host receives, until Heal.
func Filter(t testing.TB, node int, rule string) {
	t.Helper()
	MustRun(t, nil, On(node, nil, "nft", "add table ip t; add chain ip t in { type filter hook input priority 0; }; add rule ip t in "+rule)...)
}

// Heal removes all rules from some nodes' test hosts.
func Heal(t testing.TB, nodes ...int) {
	for _, node := range nodes {
		MustRun(t, nil, On(node, nil, "nft", "flush ruleset")...)
	}
}
