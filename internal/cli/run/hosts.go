package run

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
)

const maxHostfileBytes = 1 << 20

// Slots has one entry for each rank that can be started: the name of its host.
type Slots []string

// A name cannot start with a dash, which ssh would take for an option.
var hostPattern = regexp.MustCompile(
	`(?i)^((?:\w[\w.-]*@)?(?:\w[\w.-]*|\[[\da-f:.]+\]))(?:\s*:\s*(\d+)|\s+(?:slots\s*=\s*)?(\d+))?(?:\s+max[-_]slots\s*=\s*\d+)?$`)

// ParseHosts reads a list such as "a:4,b:4".
func ParseHosts(list string) (slots Slots, err error) {
	for entry := range strings.SplitSeq(list, ",") {
		if slots, err = slots.add(entry); err != nil {
			return nil, err
		}
	}
	return slots.orError()
}

// ReadHostfile reads a file with one host a line: "a", "a:4" or "a slots=4".
func ReadHostfile(path string) (slots Slots, err error) {
	lines, err := textfile.Lines(path, maxHostfileBytes)
	if err != nil {
		return nil, err
	}
	for i, line := range lines {
		entry, _, _ := strings.Cut(line, "#")
		if slots, err = slots.add(entry); err != nil {
			return nil, fmt.Errorf("%s line %d: %w", path, i+1, err)
		}
	}
	return slots.orError()
}

func (s Slots) add(entry string) (Slots, error) {
	entry = strings.TrimSpace(strings.NewReplacer(`"`, "", `'`, "").Replace(entry))
	if entry == "" {
		return s, nil
	}
	match := hostPattern.FindStringSubmatch(entry)
	if match == nil {
		return nil, fmt.Errorf("%.64q is not a host: write NAME, NAME:RANKS or NAME slots=RANKS, with an IPv6 address in brackets", entry)
	}
	count, err := strconv.Atoi(cmp.Or(match[2], match[3], "1"))
	if err != nil || count < 1 || count > config.MaxRanks-len(s) {
		return nil, fmt.Errorf("%.64q: a host takes 1 rank or more, and a job has %d at most", entry, config.MaxRanks)
	}
	at := strings.LastIndex(match[1], "@") + 1
	name := match[1][:at] + strings.ToLower(strings.Trim(match[1][at:], "[]"))
	return append(s, slices.Repeat([]string{name}, count)...), nil
}

func (s Slots) orError() (Slots, error) {
	if len(s) == 0 {
		return nil, errors.New("no host is named: write them like a:4,b:4, or one a line in a hostfile")
	}
	return s, nil
}

// Place returns the hosts, and each rank's index among them.
func (s Slots) Place() (hosts []string, nodeOf []int) {
	index := map[string]int{}
	for _, name := range s {
		if _, seen := index[name]; !seen {
			index[name], hosts = len(hosts), append(hosts, name)
		}
		nodeOf = append(nodeOf, index[name])
	}
	return hosts, nodeOf
}
