// Command engine uses the names of shm and inter that a program outside the module can call.
// The others need a value of an internal type.
package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/inter/verbs"
	"github.com/hiercoll/hiercoll/shm"
	"github.com/hiercoll/hiercoll/topo"
)

func main() {
	for _, a := range append(inter.Algorithms(0), inter.Linear, inter.ReduceBcast, inter.RecursiveDoubling, inter.Rabenseifner,
		inter.Ring, inter.Pairwise, inter.Binomial, inter.Chain, inter.ScatterAllgather) {
		for _, step := range a.Append(inter.Steps{}, inter.Problem{Kind: 0, Nodes: 3, Me: 1, Root: 0, Count: 12, Starts: nil, Stride: 0}) {
			fmt.Println(a.Name, step.To, step.Send.Lo, step.Send.Hi, step.From, step.Recv.Len(), step.Use)
		}
	}
	var lane *inter.Lane = inter.NewLane(inter.Transport(nil), nil, nil)
	lane.SetInbox(nil)
	fmt.Println(inter.Step{Send: inter.Span{}}, []inter.Use{inter.Store, inter.Combine, inter.Hold}, inter.DivisibleBytes, lane.Busy())
	fmt.Println(errors.Is(&inter.LinkError{Rank: 1, Err: io.EOF}, io.EOF), tcp.Is(nil))

	ports := verbs.Named([]topo.Port{{Device: "a", Number: 1}, {Device: "b", Number: 1}}, "b:1")
	_, _, _ = verbs.Find, verbs.Probe, verbs.Lane{Socket: 1, Peers: 1, Chunks: nil, NoInbox: true}
	fmt.Println(verbs.Nearest([]verbs.Port{{Port: ports[0]}}, 0, 0))

	memory, err := shm.MapPrivate(shm.PartBytes(1))
	shm.Register(0, memory, memory, memory.Unmap)
	fmt.Println(len(memory), err, shm.RingBytes(2), shm.InlineBytes, shm.CellBytes)
	fmt.Println(shm.Release(memory))
}
