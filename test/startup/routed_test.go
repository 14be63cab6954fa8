//go:build system

package startup

import (
	"fmt"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestEveryNameOfAnAddressSelectsIt(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	startOn(t, []int{0, 1}, "node0:29400", with("HIER_IFACE=lo"), sum...).Ends(1, "has only the address 127.0.0.1")
	for host := range 2 {
		testkit.ShellOn(t, host, fmt.Sprintf(`ip addr add 10.9.0.%[1]d/32 dev lo; ip route add 10.9.0.%[2]d via 198.18.0.%[2]d
			ip addr add 10.8.0.%[1]d/24 dev eth0 label eth0:fast; ip link property add dev eth0 altname uplink; ip addr add fd00::a:%[1]d/64 dev eth0 nodad`, 1+host, 2-host))
	}
	for choice, listens := range map[string]string{
		"lo": "10.9.0.", "eth0:fast": "10.8.0.", "uplink": "198.18.0.", "10.8.0.#/24": "10.8.0.", "[FD00:0::A:#]": "[fd00::a:", "10.0.0.0/8": "10.9.0.",
	} {
		const script = `HIER_IFACE=$(echo "$0" | tr '#' $((HIER_RANK + 1))) exec "$@"`
		ranks := startOn(t, []int{0, 1}, "node0:29400", nil, with("sh", "-c", script, choice, sum, "-hold")...)
		ranks[1].Await("has the sums")
		testkit.Contains(t, testkit.ShellOn(t, 1, "ss -Hltn"), listens+"2")
		ranks[0].Kill()
		ranks[1].Kill()
	}
}
