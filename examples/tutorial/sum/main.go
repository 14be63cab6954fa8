// Sum adds up one slice from every rank.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/hiercoll/hiercoll/hier"
)

func main() {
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

	// The destination comes before the source. Here they are the same slice.
	values := []float32{1, float32(c.Rank())}
	if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil {
		return err
	}
	fmt.Printf("rank %d of %d (%d on this node): %v\n", c.Rank(), c.Size(), c.LocalSize(), values)
	return nil
}
