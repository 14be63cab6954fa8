package inter

import "github.com/hiercoll/hiercoll/internal/call"

// An Algorithm is one way for nodes to carry out a collective.
type Algorithm struct {
	Name string
	// Append adds one node's steps to a list.
	Append func(Steps, Problem) Steps
}

// The algorithms. One value serves every collective that Algorithms lists it for.
var (
	Linear            = define("linear", linear)
	ReduceBcast       = define("reduce-bcast", reduceBcast)
	RecursiveDoubling = define("recursive-doubling", recursiveDoubling)
	Rabenseifner      = define("rabenseifner", rabenseifner)
	Ring              = define("ring", ring)
	Pairwise          = define("pairwise", pairwise)
	AllPairs          = define("all-pairs", allPairs)
	Binomial          = define("binomial", rooted(binomialTree))
	Chain             = define("chain", rooted(chain))
	ScatterAllgather  = define("scatter-allgather", scatterAllgather)
)

var byName = map[string]*Algorithm{}

func define(name string, steps func(Steps, Problem) Steps) *Algorithm {
	byName[name] = &Algorithm{name, steps}
	return byName[name]
}

// Find returns the algorithm of a name, or nil.
func Find(name string) *Algorithm { return byName[name] }

// Algorithms returns those that kind.Algorithms names. Multicast has no steps, and is left out.
func Algorithms(kind call.Kind) (list []*Algorithm) {
	for _, name := range kind.Algorithms() {
		if a := Find(name); a != nil {
			list = append(list, a)
		}
	}
	return list
}

// rooted makes a broadcast serve Reduce too.
func rooted(broadcast func(Steps, Problem) Steps) func(Steps, Problem) Steps {
	return func(s Steps, p Problem) Steps {
		if p.Kind == call.Reduce {
			return s.backwards(broadcast, p)
		}
		return broadcast(s, p)
	}
}
