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
	Linear            = &Algorithm{"linear", linear}
	ReduceBcast       = &Algorithm{"reduce-bcast", reduceBcast}
	RecursiveDoubling = &Algorithm{"recursive-doubling", recursiveDoubling}
	Rabenseifner      = &Algorithm{"rabenseifner", rabenseifner}
	Ring              = &Algorithm{"ring", ring}
	Pairwise          = &Algorithm{"pairwise", pairwise}
	Binomial          = &Algorithm{"binomial", rooted(binomialTree)}
	Chain             = &Algorithm{"chain", rooted(chain)}
	ScatterAllgather  = &Algorithm{"scatter-allgather", scatterAllgather}
)

// Algorithms lists the algorithms that can carry out a collective.
func Algorithms(kind call.Kind) []*Algorithm {
	return [call.NumKinds][]*Algorithm{
		call.Allreduce:     {Linear, ReduceBcast, RecursiveDoubling, Rabenseifner, Ring, Pairwise},
		call.Reduce:        {Linear, Binomial, Chain, Pairwise},
		call.Bcast:         {Linear, Binomial, Chain, ScatterAllgather},
		call.Allgather:     {Linear, RecursiveDoubling, Ring},
		call.ReduceScatter: {Linear, Ring, Pairwise},
	}[kind]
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
