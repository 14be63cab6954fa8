package main

import (
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// terminal names the stream for a progress bar. Where it can, the bar shares the table's, to stay in order with it.
func terminal() string {
	switch {
	case term.IsTerminal(int(os.Stdout.Fd())):
		return "stdout"
	case term.IsTerminal(int(os.Stderr.Fd())):
		return "stderr"
	}
	return ""
}

// addProgressFlag adds the hidden flag that passes terminal's result to the ranks, which see only a pipe.
func addProgressFlag(cmd *cobra.Command) *string {
	stream := cmd.Flags().String("progress", "", "")
	_ = cmd.Flags().MarkHidden("progress") // it exists
	return stream
}

// progressStream is where a rank draws its progress bar, or nil.
func progressStream(startedSelf bool, told string) io.Writer {
	if !startedSelf {
		told = terminal()
	}
	return map[string]io.Writer{"stdout": os.Stdout, "stderr": os.Stderr}[told]
}
