package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// turnLimit ends a contender that hangs.
const turnLimit = 5 * time.Minute

const wireFloor = "wire floor"

type race struct {
	settings
	scenario
	ranks       int
	ranksByNode []int
	seed        uint64
	isDrawn     bool // the sizes come from the seed
	results
	summaries []summary
}

func newRace(s settings, c scenario, seed uint64) *race {
	nodeOf, _ := plan.ParseSpec(c.layout) // the layouts are constants
	r := &race{settings: s, scenario: c, seed: seed, isDrawn: c.sizes == nil, ranks: len(nodeOf), ranksByNode: make([]int, slices.Max(nodeOf)+1)}
	for _, node := range nodeOf {
		r.ranksByNode[node]++
	}
	switch {
	case c.sizes != nil:
	case c.roundTrip > 0:
		last := c.longest / r.unit() * r.unit()
		r.sizes = slices.Compact(append(drawSizes(seed, cmp.Or(s.count, delayedCount)-1, 8, last, r.unit()), last))
	case s.collective == "allreduce":
		r.sizes = drawSizes(seed, cmp.Or(s.count, usualCount), 8, c.longest, r.unit())
	default:
		r.sizes = drawSizes(seed, cmp.Or(s.count, usualCount), shortestOther, longestOther, r.unit())
	}
	return r
}

// unit is the bytes that every size must be a multiple of.
func (r *race) unit() int {
	element := map[string]int{"bfloat16": 2, "float32": 4, "float64": 8}[r.datatype]
	if slices.Contains([]string{"allgather", "reducescatter", "gather", "alltoall"}, r.collective) {
		return element * r.ranks
	}
	return element
}

func (r *race) run() error {
	if r.collective != "barrier" && slices.ContainsFunc(r.sizes, func(size int) bool { return size == 0 || size%r.unit() != 0 }) {
		return fmt.Errorf("give sizes that are positive multiples of %d bytes", r.unit())
	}
	if r.againstFloor == 0 && !slices.ContainsFunc(r.contenders(), func(c contender) bool { return c.role == peer }) {
		return errors.New("-peers matches no peer of this case: try MPI")
	}
	if r.busy {
		stop, err := occupyCores()
		defer stop()
		if err != nil {
			return err
		}
	}
	for range r.rounds {
		for _, c := range r.contenders() {
			times, err := r.turn(c)
			if err != nil && (c.role == ours || c.role == inPyTorch) {
				return err
			} else if err != nil {
				log.Printf("%s failed, and misses this round: %v", c.name, err)
			}
			r.add(c.name, c.role, times)
		}
		if r.againstFloor > 0 || r.roundTrip > 0 && r.collective != "barrier" {
			times, err := r.floor()
			if err != nil {
				return err
			}
			r.add(wireFloor, limit, times)
		}
	}
	return r.report()
}

// execute runs a command, on the first test host if the scenario has any.
func (r *race) execute(command ...string) ([]byte, error) {
	if r.rate != "" {
		command = slices.Concat([]string{r.tool("netlab"), strconv.Itoa(len(r.ranksByNode)), r.rate}, command)
	}
	ctx, cancel := context.WithTimeout(context.Background(), turnLimit)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%q: %w\n%.2000s", command, err, &stderr)
	}
	return output, nil
}

// shaper is the words that put the scenario's delay or cap on the links, and then run the words after them.
func (r *race) shaper() []string {
	const script = `"$0" "$1"; shift; exec "$@"`
	switch {
	case r.roundTrip > 0:
		return []string{"bash", "-ec", script, r.tool("add-delay"), fmt.Sprint(r.roundTrip.Microseconds() / 2)}
	case r.capped:
		return []string{"bash", "-ec", script, r.tool("cap-flows"), fmt.Sprint(capMbit, "mbit")}
	}
	return nil
}

// turn returns a contender's time at each size.
func (r *race) turn(c contender) (times []float64, err error) {
	output, err := r.execute(slices.Concat(r.shaper(), c.command)...)
	if err != nil {
		return nil, err
	}
	var rows []bench.Row
	if bytes.HasPrefix(output, []byte("{")) {
		rows, err = readRows(output)
	}
	for _, row := range rows {
		if result := cmp.Or(row.OutOfPlace, row.InPlace); row.Root >= 0 { // such a call is over when its slowest rank is done
			times = append(times, result.Slowest)
		} else {
			times = append(times, result.Microseconds)
		}
	}
	for line := range strings.Lines(string(output)) {
		var size, time float64
		if _, err := fmt.Sscanf(line, "time %g %g", &size, &time); err == nil {
			times = append(times, time)
		}
	}
	if len(times) != len(r.sizes) {
		return nil, errors.Join(fmt.Errorf("%d times for %d sizes in:\n%s", len(times), len(r.sizes), output), err)
	}
	return times, nil
}

// readRows returns the rows of one or more reports of `hiercoll bench`.
func readRows(output []byte) (rows []bench.Row, err error) {
	for decoder := json.NewDecoder(bytes.NewReader(output)); ; {
		var report bench.Report
		if err := decoder.Decode(&report); errors.Is(err, io.EOF) {
			return rows, nil
		} else if err != nil {
			return nil, err
		}
		rows = append(rows, report.Rows...)
	}
}

// wireBits is the least that the busiest link must carry in one call.
func (r *race) wireBits(size int) float64 {
	bits, others := 8*float64(size), 1-1/float64(len(r.ranksByNode))
	switch r.collective {
	case "allreduce":
		return 2 * others * bits
	case "bcast", "reduce":
		return bits
	case "pingpong":
		return 2 * bits
	}
	return others * bits
}

// floor is the time of wireBits at the rate that iperf3 gets. It runs without the delay, since TCP's slow start would lower that rate.
func (r *race) floor() (times []float64, err error) {
	output, err := r.execute("bash", "-c", `on node1 iperf3 -s -1 >/dev/null &
		until on node1 ss -Hltn | grep -q 5201; do sleep 0.05; done; iperf3 -c node1 -t 2 -J`)
	if err != nil {
		return nil, err
	}
	var iperf struct {
		End struct {
			Received struct {
				Rate float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	if err := json.Unmarshal(output, &iperf); err != nil {
		return nil, err
	}
	for _, size := range r.sizes {
		times = append(times, r.wireBits(size)/iperf.End.Received.Rate*1e6)
	}
	return times, nil
}

func occupyCores() (stop func(), err error) {
	var loops []*exec.Cmd
	stop = func() {
		for _, loop := range loops {
			_, _ = loop.Process.Kill(), loop.Wait() // Wait only reports the kill
		}
	}
	cpus, err := sys.Affinity()
	for _, cpu := range cpus {
		// In this session, since the kernel may share a core fairly between sessions first.
		loop := exec.Command("setpriv", "--pdeathsig", "KILL", "taskset", "-c", strconv.Itoa(cpu), "sh", "-c", "while :; do :; done")
		if err := loop.Start(); err != nil {
			return stop, err
		}
		loops = append(loops, loop)
	}
	return stop, err
}
