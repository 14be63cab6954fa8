// Command growth shows how time grows with the number of messages, requests and communicators.
// It times each job at two sizes, ten times apart, and prints the ratio of the medians.
//
//	hiercoll run -n 2 ./benchmarks/growth
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"runtime"
	"time"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
	"github.com/hiercoll/hiercoll/hier"
)

const repeats = 5

type job func(ctx context.Context, c *hier.Comm, n int) error

var jobs = []struct {
	name  string
	small int
	run   job
}{
	{"messages, received in order", 50_000, messages(8, false)},
	{"messages, tags in reverse order", 50_000, messages(8, true)},
	{"messages of 100 KB, in reverse order", 1_000, messages(100_000, true)},
	{"queued Allreduces", 100_000, queued},
	{"communicators", 100, dups},
	{"Allocs of 80 bytes", 400, allocs},
}

func waitAll(requests []*hier.Request) (err error) {
	for _, r := range requests {
		err = errors.Join(err, r.Wait())
	}
	return err
}

// messages has all sends outstanding before the first receive begins.
func messages(bytes int, reversed bool) job {
	return func(ctx context.Context, c *hier.Comm, n int) error {
		data := make([]byte, bytes)
		var requests []*hier.Request
		for tag := 0; tag < n && c.Rank() == 0; tag++ {
			requests = append(requests, hier.StartSend(ctx, c, data, 1, tag))
		}
		err := hier.Barrier(ctx, c)
		for i := 0; i < n && c.Rank() == 1 && err == nil; i++ {
			tag := i
			if reversed {
				tag = n - 1 - i
			}
			err = hier.Recv(ctx, c, data, 0, tag)
		}
		return errors.Join(err, waitAll(requests))
	}
}

func queued(ctx context.Context, c *hier.Comm, n int) error {
	values, requests := make([]int, n), make([]*hier.Request, n)
	for i := range requests {
		requests[i] = hier.StartAllreduce(ctx, c, values[i:i+1], values[i:i+1], hier.Sum)
	}
	return waitAll(requests)
}

func dups(ctx context.Context, c *hier.Comm, n int) error {
	for range n {
		dup, err := c.Dup(ctx)
		if err != nil {
			return err
		}
		defer dup.Close()
	}
	return nil
}

func allocs(ctx context.Context, c *hier.Comm, n int) (err error) {
	buffers := make([][]byte, n)
	for i := 0; i < n && err == nil; i++ {
		buffers[i], err = hier.Alloc[byte](ctx, c, 80)
	}
	for _, buffer := range buffers {
		err = errors.Join(err, hier.Free(buffer))
	}
	return err
}

// measure returns the slowest rank's time.
func measure(ctx context.Context, c *hier.Comm, run job, n int) (time.Duration, error) {
	runtime.GC()
	err := hier.Barrier(ctx, c)
	began := time.Now()
	if err = errors.Join(err, run(ctx, c, n)); err != nil {
		return 0, err
	}
	return hier.AllreduceValue(ctx, c, time.Since(began), hier.Max)
}

func run(ctx context.Context) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	if c.Size() != 2 {
		return errors.New("start two ranks: hiercoll run -n 2 ./benchmarks/growth")
	}
	for _, job := range jobs {
		var times [2][repeats]time.Duration
		for i := range 2 * repeats {
			if times[i%2][i/2], err = measure(ctx, c, job.run, job.small*(1+9*(i%2))); err != nil {
				return err
			}
		}
		if small, large := stats.Median(times[0][:]), stats.Median(times[1][:]); c.Rank() == 0 {
			fmt.Printf("%-38s %7d: %8.1f ms   %7d: %8.1f ms   ratio %.1f\n",
				job.name, job.small, small.Seconds()*1e3, 10*job.small, large.Seconds()*1e3, float64(large)/float64(small))
		}
	}
	return nil
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
