package inter

import "math/bits"

// A cube seats N nodes on the corners of a hypercube, of which there are a power
// of two. Each of the first few corners takes two neighbouring nodes: the even
// one acts for both, and the odd one is its guest.
type cube struct{ corners, guests int }

func newCube(nodes int) cube {
	corners := 1 << (bits.Len(uint(nodes)) - 1)
	return cube{corners, nodes - corners}
}

func (c cube) corner(node int) int { return node - min((node+1)/2, c.guests) }

// node is the node that acts for a corner.
func (c cube) node(corner int) int { return corner + min(corner, c.guests) }

func (c cube) isGuest(node int) bool  { return node < 2*c.guests && node%2 == 1 }
func (c cube) hasGuest(node int) bool { return node < 2*c.guests && node%2 == 0 }

// face is the first of the width corners that differ from corner only in bits below width.
func face(corner, width int) int { return corner &^ (width - 1) }
