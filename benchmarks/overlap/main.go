// Command overlap measures how much of a step's communication ddp hides behind
// the backward pass, which is made to take as long as that communication.
//
//	hiercoll run -H a,b ./benchmarks/overlap
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"runtime"
	"time"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
	"github.com/hiercoll/hiercoll/ddp"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
)

const (
	layers = 8
	width  = 1 << 20 // floats in a layer
	rounds = 9
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// compute stands for a layer's backward pass. Each update needs the last, so its
// speed hardly depends on what the core's other hardware thread is doing.
func compute(grad []float32, updates int) {
	var value float32
	for i := range updates {
		value = value*0.5 + 1
		grad[i%width] = value
	}
}

func run(ctx context.Context) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	params := make([][]float32, layers)
	for i := range params {
		params[i] = make([]float32, width)
	}
	m, err := ddp.New(ctx, c, params)
	if err != nil {
		return err
	}
	var errs []error
	measure := func(updates int, overlap, communicate bool) float64 {
		microseconds, err := bench.Time(ctx, c, 0, 1, m.ZeroGrad, func() (err error) {
			for layer := layers - 1; layer >= 0 && err == nil; layer-- {
				compute(m.Grad(layer), updates)
				if overlap {
					err = m.Ready(ctx, layer)
				}
			}
			if communicate && err == nil {
				_, err = m.Finish(ctx, 1)
			}
			return err
		})
		errs = append(errs, err)
		return microseconds * float64(time.Microsecond) / float64(time.Millisecond)
	}
	measure(width, false, true) // opens the links
	updates := int(8 * width * measure(0, false, true) / measure(8*width, false, false))
	var communication, backward, inTurn, overlapped, hidden [rounds]float64
	for i := range rounds {
		communication[i], backward[i] = measure(0, false, true), measure(updates, false, false)
		inTurn[i], overlapped[i] = measure(updates, false, true), measure(updates, true, true)
		hidden[i] = (inTurn[i] - overlapped[i]) / communication[i]
	}
	if errors.Join(errs...) == nil && c.Rank() == 0 {
		fmt.Printf("GOMAXPROCS=%d: communication %.0f ms, backward pass %.0f ms, one after the other %.0f ms, overlapped %.0f ms: %.0f%% hidden\n",
			runtime.GOMAXPROCS(0), stats.Median(communication[:]), stats.Median(backward[:]), stats.Median(inTurn[:]), stats.Median(overlapped[:]), 100*stats.Median(hidden[:]))
	}
	return errors.Join(append(errs, m.Close())...)
}
