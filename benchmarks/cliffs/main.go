// Command cliffs looks for calls that are far slower than a float32 Sum of the same bytes: every
// type and operation, and every Start form. It prints the worst first.
//
//	hiercoll run -n 2 ./benchmarks/cliffs
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"slices"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
)

// A call may take cliffFactor times as long as the Sum, plus cliffMicroseconds.
const cliffFactor, cliffMicroseconds, rounds = 3, 1.5, 5

var (
	sizes = []int{64, 1200, 12_000, 60_000, 400_000, 4 << 20}
	shown = flag.Int("rows", 12, "how many rows to print in each table")
)

// A form is a call to time. A Start form has its blocking twin too.
type form struct {
	name      string
	run, twin func() error
}

func forms(ctx context.Context, c *hier.Comm, dst, src []float32) (all []form) {
	for t := range kernel.NumTypes {
		for op := range kernel.NumOps {
			if op.Check(t) == nil {
				all = append(all, form{fmt.Sprintf("Allreduce, %v of %v", op, t), bind.Call(ctx, c, call.Signature{Kind: call.Allreduce, Type: t, Op: op}, raw.Bytes(src), raw.Bytes(src)), nil})
			}
		}
	}
	block, next, previous := len(src)/c.Size(), (c.Rank()+1)%c.Size(), (c.Rank()+c.Size()-1)%c.Size()
	counts := slices.Repeat([]int{block}, c.Size())
	add := func(name string, twin func() error, start func() *hier.Request) {
		all = append(all, form{"Start" + name, func() error { return start().Wait() }, twin})
	}
	add("Allreduce", func() error { return hier.Allreduce(ctx, c, src, src, hier.Sum) }, func() *hier.Request { return hier.StartAllreduce(ctx, c, src, src, hier.Sum) })
	add("Reduce", func() error { return hier.Reduce(ctx, c, src, src, hier.Sum, 0) }, func() *hier.Request { return hier.StartReduce(ctx, c, src, src, hier.Sum, 0) })
	add("Bcast", func() error { return hier.Bcast(ctx, c, src, 0) }, func() *hier.Request { return hier.StartBcast(ctx, c, src, 0) })
	add("Barrier", func() error { return hier.Barrier(ctx, c) }, func() *hier.Request { return hier.StartBarrier(ctx, c) })
	add("Allgather", func() error { return hier.Allgather(ctx, c, dst, src[:block]) }, func() *hier.Request { return hier.StartAllgather(ctx, c, dst, src[:block]) })
	add("ReduceScatter", func() error { return hier.ReduceScatter(ctx, c, dst[:block], src, hier.Sum) }, func() *hier.Request { return hier.StartReduceScatter(ctx, c, dst[:block], src, hier.Sum) })
	add("Gather", func() error { return hier.Gather(ctx, c, dst, src[:block], 0) }, func() *hier.Request { return hier.StartGather(ctx, c, dst, src[:block], 0) })
	add("Scatter", func() error { return hier.Scatter(ctx, c, dst[:block], src, 0) }, func() *hier.Request { return hier.StartScatter(ctx, c, dst[:block], src, 0) })
	add("Alltoall", func() error { return hier.Alltoall(ctx, c, dst, src) }, func() *hier.Request { return hier.StartAlltoall(ctx, c, dst, src) })
	add("AlltoallV", func() error { return hier.AlltoallV(ctx, c, dst, counts, src, counts) }, func() *hier.Request { return hier.StartAlltoallV(ctx, c, dst, counts, src, counts) })
	add("Scan", func() error { return hier.Scan(ctx, c, src, src, hier.Sum) }, func() *hier.Request { return hier.StartScan(ctx, c, src, src, hier.Sum) })
	add("Exscan", func() error { return hier.Exscan(ctx, c, src, src, hier.Sum) }, func() *hier.Request { return hier.StartExscan(ctx, c, src, src, hier.Sum) })
	sendRecv := func() error { return hier.SendRecv(ctx, c, dst, previous, src, next, 0) }
	startSendRecv := func() *hier.Request { return hier.StartSendRecv(ctx, c, dst, previous, src, next, 0) }
	add("SendRecv", sendRecv, startSendRecv)
	add("SendRecv, awaited with Done", sendRecv, func() *hier.Request { r := startSendRecv(); <-r.Done(); return r })
	return all
}

// A row has the medians of the rounds, in microseconds.
type row struct {
	name             string
	time, sum, extra float64
	ofLimit          float64
}

func measure(ctx context.Context, c *hier.Comm, f form, src []float32) (r row, err error) {
	timeOf := func(run func() error) (microseconds float64) {
		if run != nil && err == nil {
			microseconds, err = bench.Time(ctx, c, 5, bench.Iterations(4*len(src))/4, func() { clear(src) }, run)
		}
		return microseconds
	}
	var times, sums, extras, shares [rounds]float64
	for i := range rounds {
		sums[i] = timeOf(func() error { return hier.Allreduce(ctx, c, src, src, hier.Sum) })
		times[i] = timeOf(f.run)
		extras[i], shares[i] = times[i]-timeOf(f.twin), times[i]/(cliffFactor*sums[i]+cliffMicroseconds)
	}
	return row{f.name + ", " + config.FormatSize(4*len(src)), stats.Median(times[:]), stats.Median(sums[:]), stats.Median(extras[:]), stats.Median(shares[:])}, err
}

func printTable(title string, rows []row, by func(row) float64) {
	slices.SortFunc(rows, func(a, b row) int { return cmp.Compare(by(b), by(a)) })
	fmt.Printf("\n| Call and bytes | Its time in µs | That of the Sum | %s |\n|---|---|---|---|\n", title)
	for _, r := range rows[:min(len(rows), *shown)] {
		fmt.Printf("| %s | %.2f | %.2f | %.2f |\n", r.name, r.time, r.sum, by(r))
	}
}

func run(ctx context.Context) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	var all, shortStarts []row
	for _, bytes := range sizes {
		count := bytes / 16 / c.Size() * c.Size() * 4 // whole elements of every type, and whole blocks
		dst, src := make([]float32, count), make([]float32, count)
		for _, f := range forms(ctx, c, dst, src) {
			r, err := measure(ctx, c, f, src)
			if err != nil {
				return err
			}
			if all = append(all, r); f.twin != nil && bytes <= 64<<10 { // in a longer call, a microsecond is lost in the noise
				shortStarts = append(shortStarts, r)
			}
		}
	}
	if c.Rank() == 0 {
		fmt.Printf("\n%s, %d ranks; median of %d rounds.\n", host.CPUName(), c.Size(), rounds)
		printTable(fmt.Sprintf("Over %d times that plus %.1f µs", cliffFactor, cliffMicroseconds), all, func(r row) float64 { return r.ofLimit })
		printTable("µs more than its blocking twin", shortStarts, func(r row) float64 { return r.extra })
	}
	return nil
}

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
