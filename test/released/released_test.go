//go:build system

package released

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// A version is a tree of the source, and its hiercoll command.
type version struct{ tree, binary string }

func (v version) run(t *testing.T, words string, env ...string) string {
	t.Helper()
	return testkit.MustRun(t, env, append([]string{v.binary}, strings.Fields(words)...)...)
}

func TestPromisesAreKept(t *testing.T) {
	list, err := os.ReadFile(testkit.Path(".ci", "released"))
	commits := regexp.MustCompile(`(?m)^[0-9a-f]{40}`).FindAllString(string(list), -1)
	if len(commits) == 0 {
		t.Fatalf("no release is listed: %v", err)
	}
	now := version{testkit.Path(), testkit.Build(t, "cmd/hiercoll")}
	for _, commit := range commits {
		old := version{t.TempDir(), filepath.Join(t.TempDir(), "hiercoll")}
		testkit.MustRun(t, nil, "sh", "-ec", `git -C "$1" archive "$2" | tar -x -C "$3"; go build -C "$3" -o "$4" ./cmd/hiercoll`,
			"sh", now.tree, commit, old.tree, old.binary)
		stored := t.TempDir()
		old.run(t, "tune --layout 2x1 -o "+stored+"/tuned.env")
		old.run(t, "bench -e 64 -n 1 --json "+stored+"/plain.json")
		old.run(t, "bench bcast -e 64 -n 1 --compare-shm --layout 2,1 --json "+stored+"/compared.json")

		for name, surface := range map[string]func(*testing.T, version) []string{
			"flags": flags, "JSON": printedJSON, "JSON tags": jsonTags,
			"settings and stored files": func(t *testing.T, v version) []string { return reread(t, v, stored) },
		} {
			t.Run(commit[:7]+" "+name, func(t *testing.T) {
				promised, kept := surface(t, old), surface(t, now)
				if len(promised) < 20 {
					t.Fatalf("too little was found to compare: %q", promised)
				}
				for _, promise := range promised {
					if i := slices.Index(kept, promise); i >= 0 {
						kept = slices.Delete(kept, i, i+1)
					} else {
						t.Errorf("lost: %s", promise)
					}
				}
			})
		}
	}
}

// flags lists each command's flags, with their letters, types and defaults.
func flags(t *testing.T, v version) (all []string) {
	flag := regexp.MustCompile(`(?m)^ +(-\w)?,? (--[\w-]+)( \w+)?  .*?(\(default ("[^"]*"|\d+)\))?$`)
	for _, command := range regexp.MustCompile(`(?m)^  ([a-z]+)  `).FindAllStringSubmatch(v.run(t, "--help"), -1) {
		for _, m := range flag.FindAllStringSubmatch(v.run(t, command[1]+" --help"), -1) {
			if all = append(all, command[1]+" "+m[2]+m[3]+" "+m[4]); m[1] != "" {
				all = append(all, command[1]+" "+m[1]+" is "+m[2])
			}
		}
	}
	return all
}

// leaves lists the path and the type of each value in some JSON. With values set, it lists those too.
func leaves(t *testing.T, name, text string, values bool) (all []string) {
	var walk func(path string, node any)
	walk = func(path string, node any) {
		switch node := node.(type) {
		case map[string]any:
			for key, child := range node {
				walk(path+"."+key, child)
			}
		case []any:
			for _, child := range node {
				walk(path+"[]", child)
			}
		default:
			if all = append(all, fmt.Sprintf("%s: %T", path, node)); values {
				all = append(all, fmt.Sprintf("%s = %v", path, node))
			}
		}
	}
	walk(name, testkit.Decode[any](t, text))
	return slices.Compact(slices.Sorted(slices.Values(all)))
}

// printedJSON lists the fields that the commands print, and the names that explain gives to its choices.
func printedJSON(t *testing.T, v version) (all []string) {
	for _, words := range []string{"env --json", "topo --json", "doctor --layout 2x1 --json", "bench -e 8 -n 1 --compare-shm --json -"} {
		all = append(all, leaves(t, words, v.run(t, words), false)...)
	}
	for collective := range strings.FieldsSeq("allreduce reduce bcast allgather reducescatter barrier gather scatter alltoall scan exscan pingpong sendrecv multicast") {
		for _, shape := range []string{"4 --count 1", "4 --count 64M", "3x2 --count 1", "3x2 --count 64M"} {
			words := "explain " + collective + " --json --layout " + shape
			all = append(all, slices.DeleteFunc(leaves(t, words, v.run(t, words), true), func(leaf string) bool {
				return strings.Contains(leaf, ".why = ") || strings.Contains(leaf, ".ranks[].") && strings.Contains(leaf, " = ")
			})...)
		}
	}
	return all
}

// jsonTags finds the fields that no command prints on this machine, such as those of a GPU.
func jsonTags(t *testing.T, v version) []string {
	dirs := "hier cmd topo internal/cli/bench internal/cli/doctor internal/control/status" // the rest is between ranks, and no promise
	if v.tree == testkit.Path() {                                                          // a field may have moved since
		dirs = "."
	}
	return strings.Fields(testkit.MustRun(t, nil, "sh", "-ec", `cd "$1"; grep -rhoP --include='*.go' --exclude='*_test.go' 'json:"\K\w+' $2`, "sh", v.tree, dirs))
}

// reread lists every setting with its default, and all that a version reads from the release's files.
func reread(t *testing.T, v version, stored string) (all []string) {
	for _, file := range []string{"", stored + "/tuned.env", testkit.Path("test", "testdata", "settings-format-1.env")} {
		settings := testkit.Decode[[]struct{ Name, Value, Source string }](t, v.run(t, "env --json", "HIER_CONFIG="+file))
		for _, setting := range settings {
			if setting.Name == "HIER_ENCRYPT" && setting.Source == "default" && setting.Value == "auto" {
				setting.Value = "off" // this default changed on purpose
			}
			all = append(all, fmt.Sprint(file, setting))
		}
	}
	for _, file := range []string{stored + "/plain.json", stored + "/compared.json", testkit.Path("test", "testdata", "bench-format-1.json")} {
		all = append(all, leaves(t, file, v.run(t, "bench --json - --from "+file), true)...)
	}
	return all
}
