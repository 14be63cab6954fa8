package main

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/doctor"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
)

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, or a job's machines and the network between them",
		Example: `  hiercoll doctor
  hiercoll doctor -H a:4,b:4
  srun -N 4 hiercoll doctor`,
		Args: cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	isRank := addRankFlag(cmd)
	p := addPlacement(cmd.Flags(), "n")
	p.settings = addSettingFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if p.isGiven() && !*isRank {
			j, err := p.job(cmd, 0)
			if err != nil {
				return err
			}
			return startSelf(cmd, j)
		}
		settings, err := p.settings.load()
		alone := []doctor.Section{{Title: doctor.Hostname(), Findings: doctor.Machine(settings, err, 1, 1)}}
		if !launchenv.Present(os.Environ()) {
			return printFindings(cmd, alone, *asJSON)
		}
		failed := func(check string, err error) error { // the error's text already says how to fix it
			alone[0].Findings = append(alone[0].Findings, doctor.Finding{Check: check, Verdict: doctor.Fail, Text: err.Error()})
			return printFindings(cmd, alone, *asJSON)
		}
		options := []hier.Option{p.settings.option(), func(o *config.Options) { o.SkipsProbe = true }}
		if _, isGiven := settings.Given[config.Timeout]; !isGiven && err == nil {
			options = append(options, hier.WithTimeout(doctor.StartTime))
		}
		c, err := hier.Init(cmd.Context(), options...)
		if err != nil {
			return failed("start-up", err)
		}
		defer c.Close()
		sections, err := doctor.Job(cmd.Context(), c, settings)
		switch {
		case c.Rank() != 0:
			return err
		case err != nil:
			return failed("reach", err)
		}
		return printFindings(cmd, sections, *asJSON)
	}
	return cmd
}

func printFindings(cmd *cobra.Command, sections []doctor.Section, asJSON bool) (err error) {
	var text strings.Builder
	for _, section := range sections {
		fmt.Fprintln(&text, printable(section.Title))
		for _, f := range section.Findings {
			fmt.Fprintf(&text, "  %-4s  %-13s  %s\n", f.Verdict, f.Check, printable(f.Text))
			if f.Fix != "" {
				fmt.Fprintf(&text, "%23s%s\n", "mend: ", f.Fix)
			}
		}
	}
	if asJSON {
		err = printJSON(cmd.OutOrStdout(), sections)
	} else {
		_, err = fmt.Fprint(cmd.OutOrStdout(), text.String())
	}
	for _, section := range sections {
		if err == nil && slices.ContainsFunc(section.Findings, func(f doctor.Finding) bool { return f.Verdict == doctor.Fail }) {
			return exitStatus(1)
		}
	}
	return err
}
