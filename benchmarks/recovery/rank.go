package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/config"
)

const (
	stepBytes = 1 << 20
	killAfter = 200 * time.Millisecond
	turns     = 15
)

func report(c *hier.Comm, name string, figure float64) {
	if c.Rank() == 0 {
		fmt.Println(name+figureMark, figure)
	}
}

func rank() error {
	ctx, data := context.Background(), make([]float32, stepBytes/4)
	_, notKilled := os.Stat(*killFile)
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	if notKilled != nil {
		if c.Rank() == *victim {
			time.AfterFunc(killAfter, die)
		}
		for err == nil {
			err = hier.Allreduce(ctx, c, data, data, hier.Sum)
		}
		if *asRank == "restart" {
			return err
		} else if c, err = c.Shrink(ctx); err != nil {
			return err
		}
	}
	defer c.Close()
	if err := hier.Allreduce(ctx, c, data, data, hier.Sum); err != nil {
		return err
	}
	ended, err := hier.AllreduceValue(ctx, c, time.Now().UnixMicro(), hier.Max)
	text, readErr := os.ReadFile(*killFile)
	killed, parseErr := strconv.ParseInt(string(text), 10, 64)
	if err := errors.Join(err, readErr, parseErr); err != nil {
		return err
	}
	if report(c, "ms from the kill to a finished Allreduce, with "+*asRank, float64(ended-killed)/1000); *asRank == "shrink" {
		return compare(ctx, c)
	}
	return nil
}

func die() {
	_ = os.WriteFile(*killFile, strconv.AppendInt(nil, time.Now().UnixMicro(), 10), 0o600) // the others miss it, and say so
	self, _ := os.FindProcess(os.Getpid())
	_ = self.Kill()
}

// compare starts a fresh job in the same processes, and times the two in turns.
func compare(ctx context.Context, shrunk *hier.Comm) error {
	fresh, err := hier.Init(ctx, hier.WithRank(shrunk.Rank(), shrunk.Size(), os.Getenv(config.Addr)+"-fresh"))
	if err != nil {
		return err
	}
	defer fresh.Close()
	for _, bytes := range []int{8, 64 << 10, 4 << 20} {
		data, calls := make([]float32, bytes/4), 2+(1<<20)/(bytes+10_000)
		var times [2][]time.Duration
		for turn := range 2 * turns {
			c := []*hier.Comm{shrunk, fresh}[turn%2]
			err := hier.Allreduce(ctx, c, data, data, hier.Sum)
			began := time.Now()
			for i := 0; i < calls && err == nil; i++ {
				err = hier.Allreduce(ctx, c, data, data, hier.Sum)
			}
			if err != nil {
				return err
			}
			times[turn%2] = append(times[turn%2], time.Since(began))
		}
		report(shrunk, fmt.Sprintf("time of an Allreduce of %s after Shrink, over a fresh job's", config.FormatSize(bytes)), float64(stats.Median(times[0]))/float64(stats.Median(times[1])))
	}
	return nil
}
