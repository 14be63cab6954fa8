package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// maxValue bounds a value's length: it is Linux's limit on a path.
const maxValue = 4096

// An Entry is a setting's value as someone gave it.
type Entry struct {
	Text   string
	Source string // "option", "environment", a file and line, or another rank
}

// FromEnvironment is the Source of a variable.
const FromEnvironment = "environment"

// Given maps settings' names to their entries.
type Given map[string]Entry

// A Config is the settings in force.
type Config struct {
	Values
	// Given holds those that are not left at their defaults, in canonical form.
	Given    Given
	Warnings []string
}

// Defaults returns the settings in force when none is given.
func Defaults() *Config {
	c := &Config{Values: Values{Rank: Auto, Size: Auto, HostTimeout: Auto}, Given: Given{}}
	for _, s := range Table {
		if s.Default != "" {
			_, _ = s.parse(&c.Values, s.Default) // a test checks the table
		}
	}
	return c
}

// Load reads the settings: an option beats the environment, which beats the
// file. Beside an error it returns those that were good.
func Load(options Given, environ []string) (*Config, error) {
	c, given := Defaults(), Given{}
	for _, variable := range environ {
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(strings.ToUpper(name), "HIER_") {
			c.note(given, name, Entry{value, FromEnvironment})
		}
	}
	for name, entry := range options {
		c.note(given, name, entry)
	}
	var fileErr error
	if path := clean(given[File].Text); path != "" {
		var fromFile Given
		fromFile, fileErr = c.readFile(path)
		maps.Copy(fromFile, given)
		given = fromFile
	}
	return c, errors.Join(fileErr, c.apply(given))
}

// note records an entry, unless it is empty or its name is unknown.
func (c *Config) note(given Given, name string, entry Entry) {
	if Find(name) == nil {
		c.Warnings = append(c.Warnings,
			fmt.Sprintf("%.64q (%s) is not a setting and is ignored; did you mean %s?", name, entry.Source, nearest(name)))
	} else if clean(entry.Text) != "" {
		given[name] = entry
	}
}

func nearest(name string) string {
	name = "HIER_" + strings.TrimPrefix(strings.ToUpper(name[:min(len(name), 64)]), "HIER_")
	return slices.MinFunc(Table, func(a, b Setting) int {
		return levenshtein.ComputeDistance(name, a.Name) - levenshtein.ComputeDistance(name, b.Name)
	}).Name
}

// clean drops the spaces and quotes that `docker --env-file` and the like leave on a value.
func clean(text string) string {
	text = strings.TrimSpace(text)
	if last := len(text) - 1; last > 0 && text[0] == text[last] && strings.ContainsRune(`"'`, rune(text[0])) {
		return clean(text[1:last])
	}
	return text
}

// With returns a copy of c in which given overrides what was there.
func (c *Config) With(given Given) (*Config, error) {
	changed := &Config{Values: c.Values, Given: maps.Clone(c.Given)}
	return changed, changed.apply(given)
}

// ForDup is With, for the options of a communicator that is made from another.
func (c *Config) ForDup(o *Options) (*Config, error) {
	for _, s := range Table {
		if _, given := o.Given[s.Name]; given && s.AtInit {
			return nil, fmt.Errorf("%s cannot change after Init: give it there", s.Name)
		}
	}
	changed, err := c.With(o.Given)
	return changed, errors.Join(o.Err, err)
}

// Changes returns the job-wide entries that ForDup has taken from some options, in canonical form.
func (c *Config) Changes(o *Options) Given {
	changes := Given{}
	for name := range o.Given {
		changes[name] = c.Given[name]
	}
	return changes.JobWide()
}

func (c *Config) apply(given Given) error {
	var errs []error
	for _, s := range Table {
		if entry, ok := given[s.Name]; ok {
			values := c.Values
			canonical, err := s.read(&values, entry)
			errs = append(errs, err)
			if err == nil {
				c.Values, c.Given[s.Name] = values, Entry{canonical, entry.Source}
			}
		}
	}
	return errors.Join(append(errs, c.checkConflicts())...)
}

func (s *Setting) read(v *Values, entry Entry) (string, error) {
	if len(entry.Text) > maxValue {
		return "", fmt.Errorf("%s (%s) is %d bytes long: the limit is %d", s.Name, entry.Source, len(entry.Text), maxValue)
	}
	canonical, err := s.parse(v, clean(entry.Text))
	if err != nil {
		return "", fmt.Errorf("%s=%q (%s): %w", s.Name, entry.Text, entry.Source, err)
	}
	return canonical, nil
}

// checkConflicts refuses a value that another setting rules out.
func (c *Config) checkConflicts() error {
	conflict := func(a, b, advice string) error {
		return fmt.Errorf("%s=%s (%s) cannot run with %s=%s (%s): unset one of them%s",
			a, c.Given[a].Text, c.Given[a].Source, b, c.Given[b].Text, c.Given[b].Source, advice)
	}
	const inTheClear = "; only TCP can be encrypted"
	switch {
	case c.Linear && c.Reproducible:
		return conflict(Linear, Reproducible, "")
	case c.Compress != Off && c.Reproducible:
		return conflict(Compress, Reproducible, "; what is rounded depends on where the ranks run")
	case c.Compress != Off && c.Linear:
		return conflict(Compress, Linear, "")
	case c.Encrypt == On && c.Net != "auto" && c.Net != "tcp":
		return conflict(Net, Encrypt, inTheClear)
	case c.Encrypt == On && c.UsesMulticast():
		return conflict(Bcast, Encrypt, inTheClear)
	}
	for kind, choices := range c.Algorithms {
		setting, reduces := AlgorithmSettings[call.Kind(kind)], call.Kind(kind).Reduces()
		for _, choice := range choices {
			switch a := choice.algorithm; {
			case a == "":
			case c.Linear && a != "linear":
				return conflict(setting, Linear, "")
			case c.Reproducible && reduces && a != "pairwise":
				return conflict(setting, Reproducible, ", or use pairwise, which alone can keep the order of the sum")
			}
		}
	}
	return nil
}

// JobWide returns the entries that other ranks are told of.
func (g Given) JobWide() Given {
	shared := Given{}
	for _, s := range Table {
		if entry, ok := g[s.Name]; ok && s.Scope == JobWide && (s.Name != Encrypt || entry.Text == On) { // no rank can turn that off for another
			shared[s.Name] = entry
		}
	}
	return shared
}

// Agree merges the job-wide entries of all ranks. One that only some ranks were
// given applies to all; two values for one setting are an error.
func Agree(byRank []Given) (Given, error) {
	agreed, first := Given{}, map[string]int{}
	for rank, given := range byRank {
		for _, s := range Table {
			entry, ok := given[s.Name]
			if !ok || s.Scope != JobWide {
				continue
			}
			if earlier, seen := agreed[s.Name]; !seen {
				agreed[s.Name], first[s.Name] = Entry{entry.Text, fmt.Sprintf("%s on rank %d", entry.Source, rank)}, rank
			} else if earlier.Text != entry.Text {
				return nil, fault.New(fault.Mismatch, rank,
					"%s is %q on rank %d but %q on rank %d; give it one value, or give it to only some ranks",
					s.Name, earlier.Text, phrase.Rank(first[s.Name]), entry.Text, phrase.Rank(rank))
			}
		}
	}
	return agreed, nil
}
