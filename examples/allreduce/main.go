// Sums a number over all ranks: hiercoll run -n 4 ./examples/allreduce
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/hiercoll/hiercoll/hier"
)

func main() {
	ctx := context.Background()
	c, err := hier.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	sum := []float32{float32(c.Rank() + 1)}
	if err := hier.Allreduce(ctx, c, sum, sum, hier.Sum); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("rank %d of %d: the sum is %v\n", c.Rank(), c.Size(), sum[0])
	c.Close()
}
