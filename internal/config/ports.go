package config

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
)

// A PortRange is the TCP ports from First to Last, both included. Its zero value leaves the choice to the kernel.
type PortRange struct{ First, Last uint16 }

// Len is the number of ports, or 0 for the zero value.
func (r PortRange) Len() int {
	if r.First == 0 {
		return 0
	}
	return int(r.Last-r.First) + 1
}

// At returns the port at an index, which wraps around.
func (r PortRange) At(index int) uint16 { return r.First + uint16(index%r.Len()) }

func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// Firewalls write a range with a dash or a colon. A dash that is pasted from a document may be an en dash.
var portRangePattern = regexp.MustCompile(`^(\d+)(?:\s*(?:[-:–]|\.\.)\s*(\d+))?(?i:/tcp)?$`)

func portRange(v *Values, text string) (string, error) {
	match := portRangePattern.FindStringSubmatch(text)
	if match == nil {
		return "", errors.New("use one range of TCP ports, such as 30000-30100")
	} else if match[2] == "" {
		match[2] = match[1]
	}
	var ends [2]uint16
	for i, digits := range match[1:] {
		port, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || port == 0 {
			return "", fmt.Errorf("there is no port %s: use ports from 1 to 65535, such as 30000-30100", digits)
		}
		ends[i] = uint16(port)
	}
	if ends[0] > ends[1] {
		return "", fmt.Errorf("the range is reversed: write %v", PortRange{ends[1], ends[0]})
	}
	v.Ports = PortRange{ends[0], ends[1]}
	return v.Ports.String(), nil
}
