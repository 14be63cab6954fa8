package main

import (
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
)

type benchFlags struct {
	bench.Request
	*placement
	json, plot, from string
	progress         *string
	isRank           *bool
}

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench [COLLECTIVE]",
		Short: "Measure a collective, and check its results",
		Long: `Measure a collective, and check its results. The flags and columns are those of nccl-tests.

The collectives are allreduce, reduce, bcast, allgather, reducescatter, barrier, gather,
scatter, alltoall, scan and exscan. Messages have three patterns: pingpong (a round trip
between the two halves of the ranks), sendrecv (a ring) and multicast (root to all others).

It starts two ranks of its own, or those that the flags ask for, unless a launcher
started it as a rank. Before each call every rank rewrites its input and passes a
barrier, untimed. A time is each rank's median, averaged over the ranks.`,
		Example: `  hiercoll bench allreduce -b 8 -e 64M -f 2
  hiercoll bench allreduce --ranks 4 --compare-shm --plot shm.svg
  hiercoll bench allreduce --ranks 4 --device cuda --alloc
  mpirun -n 8 hiercoll bench bcast --json bcast.json`,
	}
	var b benchFlags
	flags := cmd.Flags()
	flags.StringVarP(&b.Min, "minbytes", "b", "8", "the smallest size")
	flags.StringVarP(&b.Max, "maxbytes", "e", "", "the largest size (default 32M, or the smallest if that is larger)")
	flags.IntVarP(&b.Factor, "stepfactor", "f", 2, "the factor between sizes")
	flags.StringVarP(&b.Step, "stepbytes", "i", "", "the difference between sizes, in place of a factor")
	flags.StringSliceVar(&b.Sizes, "sizes", nil, "these sizes, in place of a range")
	flags.IntVarP(&b.Iterations, "iters", "n", 0, "timed calls at each size (default: 200 for small sizes, down to 5)")
	flags.IntVarP(&b.Warmups, "warmup_iters", "w", 5, "untimed calls before those")
	flags.IntVarP(&b.Check, "check", "c", 1, "check the results: 1 or 0")
	flags.StringVarP(&b.Op, "op", "o", "sum", "the operation, or all")
	flags.StringVarP(&b.Type, "datatype", "d", "float32", "the type of the elements, or all")
	flags.IntVarP(&b.Root, "root", "r", 0, "the root, where the call has one")
	flags.BoolVar(&b.Alloc, "alloc", false, "take the buffers from Alloc")
	flags.Var((*deviceFlag)(&b.OnGPU), "device", deviceUsage)
	flags.BoolVar(&b.InPlaceOnly, "in-place", false, "measure only in place")
	flags.BoolVar(&b.CompareSHM, "compare-shm", false, "show shared memory on and off side by side, in place")
	flags.StringVar(&b.json, "json", "", "write the results to this file; - prints them instead of the table")
	flags.StringVar(&b.plot, "plot", "", "draw the results in this .svg, .png or .pdf file")
	flags.StringVar(&b.from, "from", "", "measure nothing: show or plot the results in this JSON file")
	b.progress = addProgressFlag(cmd)
	b.isRank, b.placement = addRankFlag(cmd), addPlacement(flags, "")
	b.settings = addSettingFlags(flags)
	cmd.RunE = b.run
	return cmd
}

func (b *benchFlags) run(cmd *cobra.Command, args []string) (err error) {
	if b.Collective, err = oneCollective(args); err != nil {
		return err
	}
	if b.from != "" {
		return b.reopen(cmd)
	}
	if *b.isRank || launchenv.Present(os.Environ()) && !b.isGiven() {
		return b.asRank(cmd)
	}
	j, err := b.job(cmd, 2)
	if err != nil {
		return err
	}
	if _, err := b.Plan(len(j.NodeOf)); err != nil {
		return err
	}
	if len(j.Hosts) == 0 {
		if err := b.checkOutputs(); err != nil {
			return err
		}
	}
	return startSelf(cmd, j, "--progress="+terminal())
}

func (b *benchFlags) table(cmd *cobra.Command) io.Writer {
	if b.json == "-" {
		return io.Discard
	}
	return cmd.OutOrStdout()
}

func (b *benchFlags) asRank(cmd *cobra.Command) error {
	c, err := hier.Init(cmd.Context(), b.settings.option())
	if err != nil {
		return err
	}
	defer c.Close()
	plan, err := b.Plan(c.Size())
	if err == nil && c.Rank() == 0 {
		err = b.checkOutputs()
	}
	var report *bench.Report
	if err == nil {
		report, err = plan.Run(cmd.Context(), c, b.table(cmd), progressStream(*b.isRank, *b.progress))
	}
	if err != nil {
		c.Abort(err)
	}
	if c.Rank() == 0 && report != nil && len(report.Rows) > 0 { // what was measured before a failure is kept
		err = errors.Join(err, b.save(cmd, report), report.Err())
	}
	return errors.Join(err, c.Close())
}

func (b *benchFlags) reopen(cmd *cobra.Command) error {
	report, err := bench.ReadReport(b.from)
	if err != nil {
		return err
	}
	if err := b.checkOutputs(); err != nil {
		return err
	}
	_, err = io.WriteString(b.table(cmd), report.Table())
	return errors.Join(err, b.save(cmd, report))
}

// checkOutputs finds a bad path before the time is spent.
func (b *benchFlags) checkOutputs() error {
	if b.plot != "" {
		if err := bench.CheckPlotPath(b.plot); err != nil {
			return err
		}
	}
	for _, path := range []string{b.json, b.plot} {
		if path != "" && path != "-" {
			if err := textfile.CheckWritable(path); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *benchFlags) save(cmd *cobra.Command, report *bench.Report) (err error) {
	if b.json == "-" {
		err = printJSON(cmd.OutOrStdout(), report)
	} else if b.json != "" {
		err = report.Write(b.json)
	}
	if b.plot != "" {
		err = errors.Join(err, report.Plot(b.plot))
	}
	return err
}
