package test

import (
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// forbidden has the rules under the table in docs/architecture.md: the importers, and what they must not import.
var forbidden = map[string]string{
	`^shm$`:                        `^inter(/|$)`,
	`^inter(/|$)`:                  `^shm$`,
	`^(hier|gpuipc|ddp|hiertest)$`: `^(shm|inter(/.*)?|internal/(control.*|transport|multicast|step|trial))$`,
	`^(hier|gpuipc|internal/(gpu.*|libhiercoll|comm|resize|memory|setup|trial|step|coll|p2p))$`: `^inter/(tcp|verbs)$`,
	`^internal/control/agreement$`: `^(net|os|time|sync|internal/.*)$`,
}

func TestPackagesKeepTheRulesOfTheArchitecture(t *testing.T) {
	const module = "github.com/hiercoll/hiercoll/"
	page, err := os.ReadFile(testkit.Path("docs", "architecture.md"))
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "| Package | Job |")
	table, _, _ = strings.Cut(table, "\n\n")
	rowOf := map[string]int{}
	for row, line := range strings.Split(table, "\n")[2:] {
		for _, name := range regexp.MustCompile("`(.*?)`").FindAllStringSubmatch(strings.Split(line, "|")[1], -1) {
			if _, err := os.Stat(testkit.Path(name[1])); err != nil {
				t.Error(err)
			}
			rowOf[name[1]] = row + 1
		}
	}
	find := func(dir string) int { // a package is in the row of its nearest folder that is listed, or else in 0
		for ; rowOf[dir] == 0 && dir != "."; dir = path.Dir(dir) {
		}
		return rowOf[dir]
	}
	listing := testkit.MustRun(t, nil, "go", "list", "-C", testkit.Path(), "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")
	for line := range strings.Lines(listing) {
		paths := strings.Fields(line)
		importer, isOurs := strings.CutPrefix(paths[0], module) // go reports its downloads too
		if isOurs && find(importer) == 0 {
			t.Errorf("%s is in no row", importer)
		}
		for _, imported := range paths[1:] {
			imported, isInModule := strings.CutPrefix(imported, module)
			isWrong := isInModule && find(imported) < find(importer)
			for importers, rule := range forbidden {
				isWrong = isWrong || regexp.MustCompile(importers).MatchString(importer) && regexp.MustCompile(rule).MatchString(imported)
			}
			if isOurs && isWrong {
				t.Errorf("%s imports %s", importer, imported)
			}
		}
	}
}
