package topo

import (
	"path/filepath"
	"strings"
)

// PCIPath follows a link in sysfs, and lists the device's host bridge, the bridges below that, and the device. It is empty for one that is not on PCI.
func PCIPath(link string) []string {
	path, _ := filepath.EvalSymlinks(link)
	_, below, _ := strings.Cut(path, "/devices")
	if _, below, isOnPCI := strings.Cut(below, "/pci"); isOnPCI {
		return strings.Split(below, "/")
	}
	return nil
}
