package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/internal/config"
)

type settingRow struct {
	Name    string `json:"name"`
	Value   string `json:"value"`
	Source  string `json:"source"`
	Meaning string `json:"meaning"`
}

func envCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "env", Short: "List each setting, its value and where that came from", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	flags := addSettingFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		settings, err := flags.load()
		for _, warning := range settings.Warnings {
			cmd.PrintErrln("hiercoll:", warning)
		}
		if err != nil {
			return err
		}
		rows := settingRows(settings)
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), rows)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintln(table, "SETTING\tVALUE\tFROM\tMEANING") // Flush returns the error
		for _, row := range rows {
			_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", row.Name, printable(cmp.Or(row.Value, "-")), printable(row.Source), row.Meaning)
		}
		return table.Flush()
	}
	return cmd
}

func settingRows(settings *config.Config) (rows []settingRow) {
	for _, s := range config.Table {
		entry, given := settings.Given[s.Name]
		if !given {
			entry = config.Entry{Text: s.Default, Source: "default"}
		} else if s.Scope == config.Secret {
			entry.Text = "(hidden)"
		}
		rows = append(rows, settingRow{s.Name, entry.Text, entry.Source, strings.ReplaceAll(s.Meaning, "`", "")})
	}
	return rows
}

// printable quotes text that would disturb a table or a terminal.
func printable(text string) string {
	if strconv.CanBackquote(text) && !strings.Contains(text, "\t") {
		return text
	}
	return strconv.Quote(text)
}

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
