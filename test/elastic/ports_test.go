//go:build system

package elastic

import (
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// The range is just large enough for the first host: two ports for each rank, one for start-up and one for replacements.
func TestAJobRecoversBehindAFirewall(t *testing.T) {
	testkit.NeedProgram(t, "nft", "nftables")
	if testkit.Build(t, "cmd/hiercoll"); !testkit.InNetlab(t, 3, "none") {
		return
	}
	const ports, hosts = "30000-30005", "--ssh on -H node0:2,node1:2,node2:2 "
	for node := range 3 {
		testkit.Filter(t, node, "iif eth0 tcp flags & (syn | ack) == syn tcp dport != "+ports+" counter drop")
	}
	job := launch(t, hosts+"--min-ranks 4 --max-replacements 1 --ports "+ports, `exec "$@"`, summingRank...)
	job.Await("group: [0 1 2 3 4 5]")
	signalRank(t, job, "0", syscall.SIGKILL)
	job.Await("group: [1 2 3 4 5 6]")
	signalRank(t, job, "3", syscall.SIGKILL)
	job.Await("group: [1 2 4 5 6]")
	signalRank(t, job, "1", syscall.SIGUSR1)
	job.Ends(0)
	for node := range 3 {
		testkit.Contains(t, testkit.ShellOn(t, node, "nft list ruleset; ! grep hiercoll-port /proc/net/unix"), "counter packets 0 ")
	}

	// Without the setting, the same firewall stops the job.
	launch(t, hosts+"--timeout 5s", `exec "$@"`, summingRank...).Ends(1, "Init waited")
}
