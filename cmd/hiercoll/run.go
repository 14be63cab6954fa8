package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/internal/cli/run"
)

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] PROGRAM [ARGS...]",
		Short: "Start a program as the ranks of a job",
		Long: `Start a program as the ranks of a job. A Go package is built first, once.

Output passes through in whole lines. Rank 0 gets the input, and all ranks
the signals. When a rank fails, the others have two seconds to report; then all are
stopped, and the exit status is that rank's. With --min-ranks the others go on,
if the program calls Shrink, and the status is 0 if that many finish the job.`,
		Example: `  hiercoll run -n 4 ./examples/allreduce
  hiercoll run --layout 2x4 --allreduce ring ./train --epochs 3
  hiercoll run -H a:4,b:4 --max-restarts 2 ./train
  hiercoll run -H a:4,b:4 --min-ranks 4 --max-replacements 10 ./train`,
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	p := addPlacement(flags, "n")
	restarts := flags.Int("max-restarts", 0, "how often to rerun a job that fails")
	least := flags.Int("min-ranks", 0, "go on while so many ranks live (default: all must)")
	replacements := flags.Int("max-replacements", 0, "how often to start a new rank in the place of one that fails, for Grow to admit; needs --min-ranks")
	grace := flags.Duration("grace", run.DefaultGrace, "the time from SIGTERM, or Ctrl-C, to SIGKILL")
	tag := flags.Bool("tag", false, "start each line of output with its rank")
	cleanup := flags.Bool(run.CleanupFlag, false, "")
	_ = flags.MarkHidden(run.CleanupFlag) // it exists
	p.settings = addSettingFlags(flags)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *cleanup {
			run.Cleanup(cmd.InOrStdin())
			return nil
		}
		switch {
		case *restarts < 0:
			return errors.New("--max-restarts is negative: use 0 or more")
		case *replacements < 0:
			return errors.New("--max-replacements is negative: use 0 or more")
		case *grace < 0:
			return errors.New("--grace is negative: use a time such as 30s")
		}
		j, err := p.job(cmd, 0)
		if err != nil {
			return err
		}
		switch {
		case len(args) == 0:
			return errors.New("name the program to run, as in: hiercoll run -n 4 ./train")
		case flags.Changed("min-ranks") && (*least < 1 || *least > len(j.NodeOf)):
			return fmt.Errorf("--min-ranks %d: use 1 to %d, the number of ranks", *least, len(j.NodeOf))
		case *replacements > 0 && (*least == 0 || *least == len(j.NodeOf)):
			return fmt.Errorf("--max-replacements needs a job that goes on after a failure: give --min-ranks a number below its %d ranks", len(j.NodeOf))
		}
		j.MinRanks, j.MaxReplacements, j.Grace = *least, *replacements, *grace
		j.Program, j.Args, j.MaxRestarts, j.Tag = args[0], args[1:], *restarts, *tag
		return start(cmd, j)
	}
	return cmd
}

// mpiFlags are the names that mpirun and mpiexec have for the flags here.
var mpiFlags = map[string]string{
	"-np": "--ranks", "--np": "--ranks", "-host": "--hosts", "--host": "--hosts", "-hosts": "--hosts", "-hostfile": "--hostfile",
}

// respell replaces mpirun's names for flags with ours, and leaves the program's own arguments alone.
func respell(args []string) []string {
	args = slices.Clone(args)
	for i := 1; i < len(args) && args[i] != "--"; i++ {
		name, _, hasValue := strings.Cut(args[i], "=")
		if own, isMPI := mpiFlags[name]; isMPI {
			args[i] = own + args[i][len(name):]
		}
		switch {
		case args[0] != "run":
		case !strings.HasPrefix(name, "-"):
			return args
		case !hasValue && name != "--tag" && (len(name) == 2 || strings.HasPrefix(args[i], "--")):
			i++ // the flag's value
		}
	}
	return args
}
