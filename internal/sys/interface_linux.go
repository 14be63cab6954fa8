package sys

import (
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"
)

// LookUpInterface resolves the names that package net does not know. It returns the index of the interface
// with a name or an alternative name of up to 15 bytes, or else the address with a label such as eth0:1.
func LookUpInterface(name string) (index int, labelled netip.Addr) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return 0, labelled
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, labelled
	}
	defer FD(fd).Close()
	if !strings.Contains(name, ":") && unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request) == nil {
		return int(request.Uint32()), labelled
	}
	if unix.IoctlIfreq(fd, unix.SIOCGIFADDR, request) == nil {
		ip, _ := request.Inet4Addr() // the call gives no other kind
		labelled, _ = netip.AddrFromSlice(ip)
	}
	return 0, labelled
}
