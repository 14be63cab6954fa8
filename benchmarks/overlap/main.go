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

	"github.com/hiercoll/hiercoll/ddp"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/bench"
)

const (
	layers = 8
	width  = 1 << 20 // floats in a layer
	calls  = 5
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// compute stands for a layer's backward pass.
func compute(grad []float32, updates int) {
	for i := range updates {
		grad[i%width] = grad[i%width]*0.5 + 1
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
		microseconds, err := bench.Time(ctx, c, 1, calls, m.ZeroGrad, func() (err error) {
			for layer := layers - 1; layer >= 0 && err == nil; layer-- {
				if compute(m.Grad(layer), updates); overlap {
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
	communication := measure(0, false, true)
	updates := int(8 * width * communication / measure(8*width, false, false))
	backward, inTurn, overlapped := measure(updates, false, false), measure(updates, false, true), measure(updates, true, true)
	if errors.Join(errs...) == nil && c.Rank() == 0 {
		fmt.Printf("GOMAXPROCS=%d: communication %.0f ms, backward pass %.0f ms, one after the other %.0f ms, overlapped %.0f ms: %.0f%% hidden\n",
			runtime.GOMAXPROCS(0), communication, backward, inTurn, overlapped, 100*(inTurn-overlapped)/communication)
	}
	return errors.Join(append(errs, m.Close())...)
}
