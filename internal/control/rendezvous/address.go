package rendezvous

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/ports"
)

// launchersInterface returns the first usable interface in the launcher's own variable, such as GLOO_SOCKET_IFNAME, or nil.
func (p *participant) launchersInterface() *Interface {
	names := strings.TrimSpace(os.Getenv(p.Interface))
	hasLoopback := false
	for name := range strings.SplitSeq(names, ",") {
		iface, _ := chooseInterface(strings.TrimSpace(name))
		if iface != nil && !iface.IP.IsLoopback() {
			return iface
		}
		hasLoopback = hasLoopback || iface != nil // a job on one host uses loopback anyway
	}
	if names != "" && !hasLoopback {
		p.log.Warn(fmt.Sprintf("%s=%.64q matches no interface of this host, and is ignored; name one in %s", p.Interface, names, config.Iface))
	}
	return nil
}

// chooseIP returns the address to listen at. meetingIP is the local address that this rank used for the rendezvous.
func (p *participant) chooseIP(ctx context.Context, iface *Interface, meetingIP string) (string, error) {
	isOnOneHost := net.ParseIP(meetingIP).IsLoopback()
	switch {
	case iface == nil && isOnOneHost: // prefer a HIER_JOIN address, since ranks of other hosts may join later
		return cmp.Or(ownIPAmong(ctx, p.config.Join), meetingIP), nil
	case iface == nil:
		return meetingIP, nil
	case iface.IP.IsLoopback() && !isOnOneHost:
		return "", fmt.Errorf("%s=%q has only the address %v, which the job's other hosts cannot reach; name another interface, or unset it",
			config.Iface, p.config.Iface, iface.IP)
	}
	return iface.IP.String(), nil
}

// RouteTo is the address from which this host would reach another, or the zero Addr. It sends nothing.
func RouteTo(ctx context.Context, host string) netip.Addr {
	conn, err := new(net.Dialer).DialContext(ctx, "udp", net.JoinHostPort(host, "1"))
	if err != nil {
		return netip.Addr{}
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

// interfaceOf names the interface that has an address, or is "" if none does.
func interfaceOf(ip string) string {
	if iface, _ := chooseInterface(ip); iface != nil {
		return iface.Name
	}
	return ""
}

// localIP is conn's address on this side, or "" if its other end is on this host too.
func localIP(conn net.Conn) string {
	local, isTCP := conn.LocalAddr().(*net.TCPAddr)
	if !isTCP || local.IP.IsLoopback() || local.IP.Equal(conn.RemoteAddr().(*net.TCPAddr).IP) {
		return ""
	}
	return local.AddrPort().Addr().Unmap().String()
}

// loopbackIP is the address for a job on one host, which may have only IPv6.
func loopbackIP() string {
	for _, iface := range interfaces() {
		if iface.IP.IsLoopback() {
			return iface.IP.String()
		}
	}
	return "127.0.0.1"
}

// ownIPAmong returns the first of some addresses that is this host's and not loopback, or else "".
func ownIPAmong(ctx context.Context, addresses []string) string {
	for _, address := range addresses {
		host, _, err := net.SplitHostPort(address)
		if err != nil || address[0] == '@' {
			continue
		}
		ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // the host may not exist yet
		for _, iface := range interfaces() {
			if !iface.IP.IsLoopback() && slices.ContainsFunc(ips, func(ip netip.Addr) bool { return ip.Unmap() == iface.IP }) {
				return iface.IP.String()
			}
		}
	}
	return ""
}

// listenAddress is where rank 0 listens so as to be found at addr. Unless that is
// plainly loopback it listens everywhere: a host's own name often resolves to
// loopback there, and to its real address elsewhere.
func listenAddress(addr string) string {
	host, port, err := net.SplitHostPort(addr)
	if ip, _ := netip.ParseAddr(host); err != nil || addr[0] == '@' || ip.IsLoopback() || strings.EqualFold(host, "localhost") {
		return addr
	}
	return ":" + port
}

// portsOf returns the ports that a rank may pick. That of HIER_JOIN is bound only after start-up, and is free whenever its holder has ended.
func portsOf(c *config.Config) ports.Pool {
	pool := ports.Pool{Range: c.Ports}
	if c.Join != nil {
		pool.Except = ports.Of(c.Join[0])
	}
	return pool
}

// A rootInfo is what rank 0 passes through a launcher's store: where it listens, and the secret for connecting.
type rootInfo struct {
	IPs    []string
	Port   string
	Secret string
	// Failure says why rank 0 has no port.
	Failure string `json:",omitempty"`
}

// addresses lists where to look for rank 0. It drops the addresses that this host has too, such as docker0's, unless none would remain,
// as on rank 0's own host. An address that is routed from the local address preferred comes first.
func (r rootInfo) addresses(ctx context.Context, preferred netip.Addr) []string {
	own := interfaces()
	ips := slices.DeleteFunc(slices.Clone(r.IPs), func(ip string) bool {
		return slices.ContainsFunc(own, func(iface Interface) bool { return iface.IP.String() == ip })
	})
	if len(ips) == 0 {
		ips = slices.Clone(r.IPs)
	}
	if i := slices.IndexFunc(ips, func(ip string) bool { return preferred.IsValid() && RouteTo(ctx, ip) == preferred }); i > 0 {
		ips[0], ips[i] = ips[i], ips[0]
	}
	for n, ip := range ips {
		ips[n] = net.JoinHostPort(ip, r.Port)
	}
	return ips
}
