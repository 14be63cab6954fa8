// Command recovery times a job from the kill of one rank to its next finished Allreduce: with Shrink, and with
// a restart by `hiercoll run`. After Shrink it also compares Allreduce with that of a fresh job of the same ranks.
//
//	go run ./benchmarks/recovery -layout 2x4
//
// The command hiercoll must be on the PATH.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/benchmarks/internal/stats"
)

var (
	layout = flag.String("layout", "2x4", "the ranks on each simulated node")
	runs   = flag.Int("runs", 9, "how often to kill a rank in each way")
	victim = flag.Int("victim", 0, "the rank to kill")
	// A rank has these.
	asRank   = flag.String("as", "", "for the ranks alone")
	killFile = flag.String("kill-file", "", "for the ranks alone")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	run := measure
	if *asRank != "" {
		run = rank
	}
	if err := run(); err != nil {
		log.Fatal("recovery: ", err)
	}
}

func measure() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "recovery-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	var names []string
	figures := map[string][]float64{}
	for run := range *runs {
		for _, way := range [][2]string{{"shrink", "--min-ranks=1"}, {"restart", "--max-restarts=1"}} {
			output, err := exec.Command("hiercoll", "run", "--layout", *layout, way[1], self,
				"-as", way[0], "-victim", strconv.Itoa(*victim), "-kill-file", filepath.Join(dir, fmt.Sprint(way[0], run))).CombinedOutput()
			if err != nil {
				return fmt.Errorf("%w\n%s", err, output)
			}
			for line := range strings.Lines(string(output)) {
				if name, text, isFigure := strings.Cut(line, figureMark); isFigure {
					if !slices.Contains(names, name) {
						names = append(names, name)
					}
					figure, _ := strconv.ParseFloat(strings.TrimSpace(text), 64) // report wrote it
					figures[name] = append(figures[name], figure)
				}
			}
		}
	}
	for _, name := range names {
		fmt.Printf("%-62s median %7.2f, from %.2f to %.2f\n", name, stats.Median(figures[name]), slices.Min(figures[name]), slices.Max(figures[name]))
	}
	return nil
}

const figureMark = " = "
