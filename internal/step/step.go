// Package step has the parts that calls such as Split, Alloc and Grow are made of: small
// collectives, and work on the control plane. Only the body of a communicator's call may use them.
//
// Every step carries the signature of the program's call. So ranks that make different calls get an error that names those calls.
package step

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Call is a communicator's call in progress.
type Call interface {
	Rank() int
	Size() int
	Context() context.Context
	Group() *control.Group

	// Sign sets the signature that later steps carry. Until then, the signature holds only the call's kind.
	Sign(s call.Signature)
	// Step runs a collective with equal counts on all ranks. It does not check the arguments.
	Step(s call.Signature, dst, src []byte) error

	// The rest is for waiting between two steps.
	wait.Monitor
	// ExpectRound makes Check fail as soon as a failure means that the next step cannot finish.
	ExpectRound() error
	// EndWait tells the other ranks that this one no longer waits for them.
	EndWait()
	// Woken gets a value when the result of Check may have changed.
	Woken() <-chan struct{}
}

// Barrier ends once every rank has reached it.
func Barrier(c Call) error { return c.Step(call.Signature{Kind: call.Barrier}, nil, nil) }

// Compare is a Barrier that fails unless all ranks give the same signature.
func Compare(c Call, s call.Signature) error {
	c.Sign(s)
	return Barrier(c)
}

// Max returns the largest of the ranks' values.
func Max(c Call, own int) (int, error) {
	most := []int64{int64(own)}
	err := MaxOfEach(c, most)
	return int(most[0]), err
}

// MaxOfEach is Max for several values, in place.
func MaxOfEach(c Call, values []int64) error {
	return c.Step(call.Signature{Kind: call.Allreduce, Type: kernel.Int64, Op: kernel.Max, Count: int64(len(values))}, raw.Bytes(values), raw.Bytes(values))
}

// Alltoall is an in-place MPI_Alltoall with one element of values for each rank.
func Alltoall[T any](c Call, values []T) error {
	return c.Step(call.Signature{Kind: call.Alltoall, Type: kernel.Uint8, Count: int64(raw.SizeOf[T]())}, raw.Bytes(values), raw.Bytes(values))
}

// Allgather returns each rank's value, of a type that holds no pointers.
func Allgather[T any](c Call, own T) ([]T, error) {
	all := make([]T, c.Size())
	return all, allgatherBytes(c, raw.Bytes(all), raw.Bytes([]T{own}))
}

func allgatherBytes(c Call, all, own []byte) error {
	return c.Step(call.Signature{Kind: call.Allgather, Type: kernel.Uint8, Count: int64(len(own))}, all, own)
}

// AllgatherJSON is Allgather for any type that JSON can carry.
func AllgatherJSON[T any](c Call, own T) ([]T, error) {
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	width, err := Max(c, len(text))
	if err != nil {
		return nil, err
	}
	texts, all := make([]byte, c.Size()*width), make([]T, c.Size())
	err = allgatherBytes(c, texts, append(text, bytes.Repeat([]byte{' '}, width-len(text))...))
	for rank := 0; err == nil && rank < len(all); rank++ {
		err = json.Unmarshal(texts[rank*width:][:width], &all[rank])
	}
	return all, err
}
