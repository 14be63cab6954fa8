// Command hiercoll starts, measures and explains jobs that use package hier.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/run"
	"github.com/hiercoll/hiercoll/internal/sys/ignored"
)

// An exitStatus is an error that sets the program's exit status and prints no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

func main() {
	ignored.Restore()
	root := &cobra.Command{
		Use:   "hiercoll",
		Short: "Start, measure and explain jobs that use hiercoll's collectives",

		SilenceUsage: true, SilenceErrors: true, Version: hier.Version(),
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(runCommand(), statusCommand(), benchCommand(), explainCommand(), topoCommand(), envCommand(), tuneCommand(), doctorCommand(), agentCommand())
	root.SetArgs(respell(os.Args[1:]))

	err := root.Execute()
	status, hasStatus := errors.AsType[exitStatus](err)
	if err != nil && !hasStatus {
		fmt.Fprintln(os.Stderr, "hiercoll:", err)
		status = 1
	}
	os.Exit(int(status))
}

func agentCommand() *cobra.Command {
	cmd := &cobra.Command{Use: run.AgentCommand, Hidden: true}
	ports := cmd.Flags().String(run.PortsFlag, "", "the ports to pick, as the launcher writes them")
	cmd.RunE = func(*cobra.Command, []string) error { return run.Agent(os.Stdin, os.Stdout, *ports) }
	return cmd
}
