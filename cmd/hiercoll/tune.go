package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/tune"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
)

func tuneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "tune",
		Short: "Measure the switch points of your own machines, and write a settings file",
		Long: `Measure the switch points of your own machines, and write a settings file for
HIER_CONFIG. Run it with the ranks that your job will have, on idle machines. A
setting stays at auto unless another value is clearly faster.`,
		Example: `  hiercoll tune -H a:4,b:4 --output cluster.env
  srun -N 4 --ntasks-per-node 8 hiercoll tune`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	output := flags.StringP("output", "o", "hiercoll.env", "the file to write, on rank 0's host")
	force := flags.Bool("force", false, "replace the file if it exists")
	isRank, progress := addRankFlag(cmd), addProgressFlag(cmd)
	p := addPlacement(flags, "n")
	p.settings = addSettingFlags(flags)
	check := func() error {
		if _, err := os.Stat(*output); err == nil && !*force {
			return fmt.Errorf("%s exists: name another file with --output, or replace it with --force", *output)
		}
		return textfile.CheckWritable(*output)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *isRank || launchenv.Present(os.Environ()) && !p.isGiven() {
			return tuneAsRank(cmd, p.settings, *output, check, progressStream(*isRank, *progress))
		}
		j, err := p.job(cmd, 2)
		if err == nil && len(j.Hosts) == 0 {
			err = check()
		}
		if err != nil {
			return err
		}
		return startSelf(cmd, j, "--progress="+terminal())
	}
	return cmd
}

func tuneAsRank(cmd *cobra.Command, flags settingFlags, output string, check func() error, terminal io.Writer) (err error) {
	c, err := hier.Init(cmd.Context(), flags.option())
	if err != nil {
		return err
	}
	defer c.Close()
	if c.Rank() != 0 {
		terminal = nil
	} else if err := check(); err != nil {
		c.Abort(err)
		return err
	}
	text, err := tune.Run(cmd.Context(), c, terminal)
	if err != nil || c.Rank() != 0 {
		return err
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n# To use it: export HIER_CONFIG='%s'\n", text, strings.ReplaceAll(output, "'", `'\''`))
	return errors.Join(err, textfile.Write(output, []byte(text)))
}
