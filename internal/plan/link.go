package plan

import "time"

// MaxLaneBytes is the room for all the chunks that a node has in flight between hosts. It fills 10 Gbit with a round trip of 10 ms.
const MaxLaneBytes = 32 << 20

// A Link is what the ranks have measured of the slowest way between their hosts, and agreed on.
// The zero Link stands for one whose delay is too short to matter.
type Link struct {
	RoundTrip time.Duration
	// Rate is in bytes a second, over so many Connections.
	Rate        int
	Connections int
}

// BytesIn is what the link carries in some time.
func (l Link) BytesIn(d time.Duration) int { return int(float64(l.Rate) * d.Seconds()) }

// Window is the bytes that must be in flight to keep the link full. That is twice what is
// on the wire at once, since messages do not leave evenly, and enough to give each connection work.
func (l Link) Window() int {
	const eachConnection = 64 << 10
	return l.BytesIn(l.RoundTrip) + max(0, l.Connections-1)*eachConnection
}
