package inter

import "math/bits"

// A cube maps N nodes to the corners of a hypercube, whose number is a power of
// two. The extra nodes are folded in, as in MPICH: each of the first few corners
// takes two neighbouring nodes, and the even one acts for both.
type cube struct{ corners, folded int }

func newCube(nodes int) cube {
	corners := 1 << (bits.Len(uint(nodes)) - 1)
	return cube{corners, nodes - corners}
}

func (c cube) corner(node int) int { return node - min((node+1)/2, c.folded) }

// node is the node that acts for a corner.
func (c cube) node(corner int) int { return corner + min(corner, c.folded) }

// isFolded reports whether a node hands its data to the one before it, and takes no part in the exchanges.
func (c cube) isFolded(node int) bool { return node < 2*c.folded && node%2 == 1 }

// hasFolded reports whether a node also acts for the one after it.
func (c cube) hasFolded(node int) bool { return node < 2*c.folded && node%2 == 0 }

// subcube is the first of the width corners that differ from corner only in bits below width.
func subcube(corner, width int) int { return corner &^ (width - 1) }
