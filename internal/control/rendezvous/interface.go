package rendezvous

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

// An Interface is one address of this host.
type Interface struct {
	Name  string
	IP    netip.Addr
	index int
}

func (i Interface) String() string { return fmt.Sprintf("%s (%s)", i.Name, i.IP) }

// Interfaces lists this host's addresses. It also returns an error if choice, a value of HIER_IFACE, matches no interface.
func Interfaces(choice string) ([]Interface, error) {
	_, err := chooseInterface(choice)
	return interfaces(), err
}

// interfaces lists the addresses of the interfaces that are up, IPv4 first.
// Link-local IPv6 addresses are left out: they mean nothing without a zone.
func interfaces() []Interface {
	var found []Interface
	all, _ := net.Interfaces() // on failure, callers report that no interface matches
	for _, iface := range all {
		addresses, _ := iface.Addrs()
		for _, address := range addresses {
			prefix, err := netip.ParsePrefix(address.String())
			if ip := prefix.Addr(); err == nil && iface.Flags&net.FlagUp != 0 && (ip.Is4() || !ip.IsLinkLocalUnicast()) {
				found = append(found, Interface{iface.Name, ip, iface.Index})
			}
		}
	}
	slices.SortStableFunc(found, func(a, b Interface) int { return a.IP.BitLen() - b.IP.BitLen() })
	return found
}

// chooseInterface returns the address that a name, subnet or address selects, or nil if
// choice is empty or names RDMA ports. Sockets then follow the routing table.
func chooseInterface(choice string) (*Interface, error) {
	if choice == "" {
		return nil, nil
	}
	var real []string
	var best *Interface
	fit, bestFit := fitOf(choice), 0
	for _, iface := range interfaces() {
		if f := fit(iface); f > bestFit {
			best, bestFit = &iface, f
		}
		real = append(real, iface.String())
	}
	if best != nil {
		return best, nil
	}
	if machine, err := topo.Read("/"); err == nil {
		if host.NamedPorts(machine.Ports, choice) != nil {
			return nil, nil
		}
		for _, port := range machine.Ports {
			real = append(real, "the RDMA port "+port.String())
		}
	}
	return nil, fmt.Errorf("%s=%q matches no interface that is up and has an address; this host has %s",
		config.Iface, choice, strings.Join(real, ", "))
}

// fitOf returns a function that scores how well an address matches choice; 0 is no match. Among an interface's addresses, a global
// one scores best, because routed hosts keep their reachable address on lo, next to 127.0.0.1.
func fitOf(choice string) func(Interface) int {
	ip, _ := netip.ParseAddr(strings.Trim(choice, "[]")) // an invalid address or subnet matches nothing
	subnet, _ := netip.ParsePrefix(choice)
	index, labelled := sys.LookUpInterface(choice)
	return func(iface Interface) int {
		switch {
		case iface.IP == ip.WithZone("").Unmap() || iface.IP == subnet.Addr() || iface.IP == labelled && iface.Name != choice:
			return 3
		case !subnet.Contains(iface.IP) && !strings.EqualFold(iface.Name, choice) && iface.index != index:
			return 0
		case iface.IP.IsGlobalUnicast():
			return 2
		}
		return 1
	}
}
