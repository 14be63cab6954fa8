package host

import (
	"strings"

	"github.com/hiercoll/hiercoll/topo"
)

// NamedPorts returns the RDMA ports that a choice such as "mlx5_0:1" or "mlx5_0,mlx5_2" names,
// or none if any part of it names none.
func NamedPorts(ports []topo.Port, choice string) (named []topo.Port) {
	for name := range strings.SplitSeq(choice, ",") {
		name, before := strings.TrimSpace(name), len(named)
		for _, port := range ports {
			if strings.EqualFold(name, port.Device) || strings.EqualFold(name, port.String()) {
				named = append(named, port)
			}
		}
		if len(named) == before {
			return nil
		}
	}
	return named
}
