// Mismatch has a bug: rank 1 passes a longer slice than the other ranks.
package main

import (
	"context"
	"log"

	"github.com/hiercoll/hiercoll/hier"
)

func main() {
	log.SetFlags(0)
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()

	values := make([]float32, 100)
	if c.Rank() == 1 {
		values = make([]float32, 101)
	}
	return hier.Allreduce(ctx, c, values, values, hier.Sum)
}
