package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/go-envparse"

	"github.com/hiercoll/hiercoll/internal/config/textfile"
)

const maxFileBytes = 64 << 10

func (c *Config) readFile(path string) (Given, error) {
	lines, err := textfile.Lines(path, maxFileBytes)
	if err != nil {
		return Given{}, fmt.Errorf("%s: %w; give the path of a settings file, or unset it", File, err)
	}
	return c.parseLines(path, lines)
}

// parseLines parses each line alone, so that every entry knows where it stands.
func (c *Config) parseLines(path string, lines []string) (Given, error) {
	given := Given{}
	for i, line := range lines {
		where := fmt.Sprintf("%s line %d", path, i+1)
		pairs, err := envparse.Parse(strings.NewReader(withoutComment(line)))
		if err != nil {
			// The library's message may quote a character of the token.
			return given, fmt.Errorf("%s: write it as KEY=value, with any quotes closed and any backslash "+
				"inside single quotes, or start it with # to make it a comment; a settings file is no shell script", where)
		}
		for name, value := range pairs {
			name = strings.ToUpper(name)
			_, written, _ := strings.Cut(line, "=")
			if Find(name) != nil && hasShellSyntax(written) {
				return given, fmt.Errorf("%s: %s has shell syntax, but a settings file is no shell script and nothing in it is expanded or run; "+
					"write the value out, set it in the environment instead, or put it in single quotes if it is meant as it stands", where, name)
			}
			if value != "" && strings.HasPrefix(strings.TrimSpace(written), value+"#") {
				return given, fmt.Errorf("%s: a # may start a comment or belong to the value; put a space before it, or quote the value", where)
			}
			if err := c.noteLine(given, name, Entry{value, where}); err != nil {
				return given, err
			}
		}
	}
	return given, nil
}

func (c *Config) noteLine(given Given, name string, entry Entry) error {
	if name == File {
		return errors.New(entry.Source + ": a settings file cannot name another; copy the other's lines into it")
	}
	if earlier, twice := given[name]; twice {
		first, _ := Find(name).read(new(Values), earlier)
		if second, _ := Find(name).read(new(Values), entry); first != second {
			return fmt.Errorf("%s has one value at %s and another at %s: remove one", name, earlier.Source, entry.Source)
		}
	}
	c.note(given, name, entry)
	return nil
}

// withoutComment drops a comment that follows white space. Before one, envparse refuses a tab and cuts a letter such as é in half.
func withoutComment(line string) string {
	for _, at := range quoting.FindAllStringIndex(line, -1) {
		if before := strings.TrimRight(line[:at[0]], " \t"); line[at[0]] == '#' && len(before) < at[0] {
			return before
		}
	}
	return line
}
