package wire

import (
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/hiercoll/hiercoll/internal/config"
)

// ErrNoKey says that this process lacks the secret that a connection needs.
var ErrNoKey = errors.New("the job has no secret key")

// A Key proves membership of a job.
type Key []byte

// Derive returns a key that depends on k and on every part.
func (k Key) Derive(parts ...string) Key {
	mac := hmac.New(sha256.New, k)
	for _, part := range parts {
		_, _ = fmt.Fprintf(mac, "%d:%s", len(part), part)
	}
	return mac.Sum(nil)
}

// A Credential is a Key, and the settings that say when to use TLS.
type Credential struct {
	Key Key
	// Encrypt is the value of HIER_ENCRYPT.
	Encrypt string
	// TLSSecret is set if Key may have crossed the network in the clear. It returns a second secret, which TLS connections must prove too.
	TLSSecret func() (Key, error)
}

// For returns the credential of one purpose.
func (c Credential) For(purpose ...string) Credential {
	c.Key = c.Key.Derive(purpose...)
	return c
}

func (c Credential) keyForTLS() (Key, error) {
	if c.TLSSecret == nil {
		return c.Key, nil
	}
	secret, err := c.TLSSecret()
	return secret.Derive("TLS", string(c.Key)), err
}

func (c Credential) asksForTLS(conn net.Conn) bool {
	if !IsInTheClear(conn) || c.Encrypt == config.Off {
		return false
	}
	ipOf := func(address net.Addr) netip.Addr { return address.(*net.TCPAddr).AddrPort().Addr() }
	return c.Encrypt == config.On || IsPublic(ipOf(conn.LocalAddr()), ipOf(conn.RemoteAddr()))
}

// IsPublic reports whether traffic from an address of this host to another leaves private networks.
func IsPublic(local, remote netip.Addr) bool {
	local, remote = local.Unmap(), remote.Unmap()
	return (!isPrivate(local) || !isPrivate(remote)) && !shareSubnet(local, remote)
}

// unrouted lists the private ranges that netip.Addr.IsPrivate omits: carrier-grade NAT (RFC 6598) and benchmarking (RFC 2544).
var unrouted = []netip.Prefix{netip.MustParsePrefix("100.64.0.0/10"), netip.MustParsePrefix("198.18.0.0/15")}

func isPrivate(ip netip.Addr) bool {
	return ip.IsPrivate() || ip.IsLoopback() || ip.IsLinkLocalUnicast() || slices.ContainsFunc(unrouted, func(p netip.Prefix) bool { return p.Contains(ip) })
}

func shareSubnet(local, remote netip.Addr) bool {
	own, _ := net.InterfaceAddrs() // with none known, the link is encrypted
	return slices.ContainsFunc(own, func(address net.Addr) bool {
		subnet, _ := netip.ParsePrefix(address.String()) // an invalid prefix contains nothing
		return subnet.Addr() == local && subnet.Contains(remote)
	})
}
