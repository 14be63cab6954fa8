package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

const (
	watchEvery  = 2 * time.Second
	clearScreen = "\x1b[H\x1b[2J"
)

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show what the ranks of your running jobs are doing, and who holds them up",
		Long: `Show what the ranks of your running jobs are doing, and who holds them up.

It finds the jobs that have a rank on this host, under any launcher, and asks
all their ranks. Run it as the job's user, and in the job's container if it has one.`,
		Example: `  hiercoll status
  hiercoll status --watch
  hiercoll status --prometheus > hiercoll.tmp && mv hiercoll.tmp hiercoll.prom`,
		Args: cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	asMetrics := cmd.Flags().Bool("prometheus", false, "print Prometheus's text format")
	watch := cmd.Flags().Bool("watch", false, "ask again every 2 s, until Ctrl-C")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON && *asMetrics {
			return errors.New("--json and --prometheus are two formats: give one")
		}
		ctx := cmd.Context()
		if !signal.Ignored(os.Interrupt) {
			var stop func()
			ctx, stop = signal.NotifyContext(ctx, os.Interrupt)
			defer stop()
		}
		for {
			jobs, err := status.Ask(ctx)
			switch out := cmd.OutOrStdout(); {
			case ctx.Err() != nil:
				return nil
			case err != nil:
			case *asJSON:
				err = printJSON(out, map[string]any{"jobs": jobs})
			case *asMetrics:
				_, err = io.WriteString(out, formatMetrics(jobs))
			case *watch && term.IsTerminal(int(os.Stdout.Fd())):
				_, err = io.WriteString(out, clearScreen+formatJobs(jobs))
			default:
				_, err = io.WriteString(out, formatJobs(jobs))
			}
			if err != nil || !*watch || wire.Sleep(ctx, watchEvery) != nil {
				return err
			}
		}
	}
	return cmd
}

func formatJobs(jobs []*status.Job) string {
	if len(jobs) == 0 {
		return "No job of yours has a rank on this host. One shows here once its Init has found all its ranks.\n"
	}
	var text strings.Builder
	for _, job := range jobs {
		title := strings.TrimSpace(fmt.Sprintf("Job %s %s", job.ID, job.Program))
		if job.Group != "" {
			title += ", process group " + job.Group
		}
		fmt.Fprintf(&text, "%s\n%s\n\n", printable(title), printable(job.Summary))
		table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintln(table, "RANK\tHOST\tPID\tSTATE\tWAITING\tCAME LAST\tWAITS FOR\tSINCE\tCALL")
		for _, r := range job.Ranks {
			if job.Group != "" {
				r.ID = r.Rank // PyTorch's global ranks last
			}
			_, _ = fmt.Fprintln(table, strings.Join(cellsOf(&r), "\t"))
		}
		_ = table.Flush() // a Builder takes all
		text.WriteString("\n")
	}
	return text.String()
}

func cellsOf(r *status.Rank) []string {
	rank, share, cameLast, length, awaited, call := strconv.Itoa(r.Rank), "-", "-", "-", "-", "-"
	if r.ID != r.Rank {
		rank += fmt.Sprintf(" (ID %d)", r.ID)
	}
	if r.State.HasAnswered() {
		share, cameLast = fmt.Sprintf("%.0f%%", 100*r.WaitingShare), fmt.Sprintf("%d of %d", r.CameLast, r.DelayedRounds)
	}
	if r.Call != "" {
		length, call = fmt.Sprintf("%.3f s", r.CallSeconds), printable(r.Call+" on "+r.Communicator)
	}
	if len(r.WaitsFor) > 0 {
		awaited = phrase.Ranks(r.WaitsFor).String()
	}
	return []string{rank, printable(r.Host), strconv.Itoa(r.PID), printable(string(r.State)), share, cameLast, awaited, length, call}
}
