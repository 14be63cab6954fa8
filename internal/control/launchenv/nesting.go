package launchenv

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
)

// Launchers nest, and inherit each other's variables. The one that counts is the innermost, and the variables
// alone do not say which that is: torchrun may run under mpiexec, or mpiexec in a pod that has torchrun's variables.

func present(e *environment) (found []*launcher) {
	for i, l := range launchers {
		if e.has(l.rank) && e.has(l.needs...) {
			found = append(found, &launchers[i])
		}
	}
	return found
}

// innermost returns the launcher that started this process, or nil: the one whose variables differ first on the way up the process tree.
func innermost(e *environment, process Process) (*launcher, error) {
	candidates := present(e)
	if len(candidates) == 0 {
		return nil, nil
	}
	process.Ancestors(func(environ []string) bool {
		if len(candidates) == 1 {
			return false
		}
		theirs := environmentOf(environ)
		changed := slices.DeleteFunc(slices.Clone(candidates), func(l *launcher) bool {
			return !slices.ContainsFunc(append([]string{l.rank, l.size}, l.needs...), func(name string) bool { return theirs.get(name) != e.get(name) })
		})
		if len(changed) > 0 && !changed[0].repeats(candidates[0], e) {
			candidates = changed
		}
		return len(changed) == 0
	})
	first := candidates[0]
	for _, other := range candidates[1:] {
		if first.rank != config.Rank && other.contradicts(first, e) { // HIER_RANK deliberately overrides a launcher
			return nil, fmt.Errorf("two launchers disagree, and it is not clear which started this process: %s, and %s; "+
				"unset the variables of the outer one, or set %s, %s and %s", first.describe(e), other.describe(e), config.Rank, config.Size, config.Addr)
		}
	}
	return first, nil
}

// repeats reports whether l's variables are only a wrapper script's copy of other's, as RANK and WORLD_SIZE.
// It compares only the sizes: comparing ranks could make the ranks of one job choose different launchers.
func (l *launcher) repeats(other *launcher, e *environment) bool {
	return l != other && l.name == "RANK" && e.get(l.size) == e.get(other.size)
}

// contradicts reports whether l's variables give a larger job than other's do, or a different rank in a job of the same or unknown size.
func (l *launcher) contradicts(other *launcher, e *environment) bool {
	number := func(name string) int {
		n, _ := strconv.Atoi(strings.TrimSpace(e.get(name))) // only the chosen launcher's bad numbers are reported
		return n
	}
	size, otherSize := number(l.size), number(other.size)
	if size > 0 && otherSize > 0 && size != otherSize {
		return size > otherSize
	}
	return number(l.rank) != number(other.rank) || size == 0 && otherSize == 1 && l.rank == "PMI_ID"
}

func (l *launcher) describe(e *environment) string {
	if !e.has(l.size) {
		return fmt.Sprintf("%s=%.16q", l.rank, e.get(l.rank))
	}
	return fmt.Sprintf("%s=%.16q of %s=%.16q", l.rank, e.get(l.rank), l.size, e.get(l.size))
}

var rankLike = regexp.MustCompile(`(^|_)(RANK|RANKID|PROCID)$|^JOB_COMPLETION_INDEX$|^AWS_BATCH_JOB_NODE_INDEX$`)

// strayRanks returns a warning if a process that is about to run alone has a variable that looks like a rank. The variable may come
// from an unknown launcher, or may number many separate jobs, so this is not an error.
func strayRanks(e *environment) []string {
	for _, name := range slices.Sorted(maps.Keys(e.values)) {
		if n, _ := strconv.Atoi(e.get(name)); n > 0 && rankLike.MatchString(name) {
			return []string{fmt.Sprintf("this process runs alone, as a job of one rank, though %.64q is %d; if it is one of several, set %s from that, and %s and %s; if not, set %s=1",
				name, n, config.Rank, config.Size, config.Addr, config.Size)}
		}
	}
	return nil
}
