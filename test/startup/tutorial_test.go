package startup

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// These tests hold docs/tutorial.md to what its programs and commands do. On that page, a go or python
// block follows a link to its file, an sh block is one command, and a text block is the output of the
// command before it.

// A tutorialBlock is a fenced block of the page.
type tutorialBlock struct {
	language, text string
	before         string // the prose since the last block
}

func tutorialBlocks(t *testing.T) (blocks []tutorialBlock) {
	t.Helper()
	page := testkit.ReadFile(t, testkit.Path("docs", "tutorial.md"))
	parts := strings.Split(page, "```")
	if len(parts)%2 == 0 {
		t.Fatal("the tutorial has a block that does not end")
	}
	for i := 1; i < len(parts); i += 2 {
		language, text, _ := strings.Cut(parts[i], "\n")
		blocks = append(blocks, tutorialBlock{language, text, parts[i-1]})
	}
	return blocks
}

// A tutorialStep is a command, with the output that the page shows for it.
type tutorialStep struct{ command, output string }

// needsPython reports whether python/tests/test_tutorial.py runs the step.
func (s tutorialStep) needsPython() bool {
	return strings.HasPrefix(s.command, "pip ") || strings.HasSuffix(s.command, ".py")
}

// needsHosts reports whether TestTutorialOnTwoHosts runs the step.
func (s tutorialStep) needsHosts() bool { return strings.Contains(s.command, " -H ") }

func tutorialSteps(t *testing.T) (steps []tutorialStep) {
	t.Helper()
	blocks := tutorialBlocks(t)
	for i, block := range blocks {
		switch {
		case block.language == "sh":
			steps = append(steps, tutorialStep{command: strings.TrimSpace(block.text)})
		case block.language == "text" && i > 0 && blocks[i-1].language == "sh":
			steps[len(steps)-1].output = block.text
		case block.language != "go" && block.language != "python":
			t.Fatalf("no test checks this %q block of the tutorial:\n%s", block.language, block.text)
		}
	}
	return steps
}

// tutorialEnv has `go install` write to a new folder, bin, which comes first on the PATH.
func tutorialEnv(t *testing.T) (env []string, bin string) {
	bin = t.TempDir()
	return []string{"GOBIN=" + bin, "PATH=" + bin + ":" + os.Getenv("PATH")}, bin
}

// check runs the step in the top folder of the checkout. It leaves the noise out of the output, and compares the rest.
func (s tutorialStep) check(t *testing.T, env []string, noise ...string) {
	t.Helper()
	output, status := testkit.Run(t, env, "env", "-C", testkit.Path(), "sh", "-ec", s.command)
	for _, text := range noise {
		output = strings.ReplaceAll(output, text, "")
	}
	wantStatus := 0
	if strings.Contains(s.output, "exited with status 1\n") {
		wantStatus = 1
	}
	if status != wantStatus || !slices.Equal(s.comparableLines(output), s.comparableLines(s.output)) {
		t.Fatalf("`%s` exited with %d, and printed:\n%s\nThe tutorial has status %d, and shows:\n%s", s.command, status, output, wantStatus, s.output)
	}
}

// comparableLines removes what the page says may vary: Go's downloads, the order of the ranks' lines, and which rank exits first.
func (s tutorialStep) comparableLines(output string) []string {
	output = regexp.MustCompile(`(?m)^go: downloading .*\n`).ReplaceAllString(output, "")
	output = regexp.MustCompile(`rank \d+ exited`).ReplaceAllString(output, "a rank exited")
	lines := strings.Split(output, "\n")
	if strings.HasPrefix(s.command, "hiercoll run ") {
		slices.Sort(lines)
	}
	return lines
}

func TestTutorialShowsItsFiles(t *testing.T) {
	link, shown := regexp.MustCompile(`\]\(\.\./(examples/tutorial/[^)]+)\):\s*$`), map[string]bool{}
	for _, block := range tutorialBlocks(t) {
		if block.language != "go" && block.language != "python" {
			continue
		}
		match := link.FindStringSubmatch(block.before)
		if match == nil {
			t.Fatalf("this program in the tutorial does not follow a link to its file:\n%s", block.text)
		}
		path := testkit.Path(match[1])
		shown[path] = true
		if file, err := os.ReadFile(path); err != nil {
			t.Error(err)
		} else if string(file) != block.text {
			t.Errorf("docs/tutorial.md differs from %s: copy the file into the page", match[1])
		}
	}
	err := filepath.WalkDir(testkit.Path("examples", "tutorial"), func(path string, _ fs.DirEntry, err error) error {
		if ext := filepath.Ext(path); (ext == ".go" || ext == ".py") && !shown[path] {
			t.Errorf("docs/tutorial.md does not show %s", path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestTutorialOnALaptop(t *testing.T) {
	env, _ := tutorialEnv(t)
	steps := slices.DeleteFunc(tutorialSteps(t), func(s tutorialStep) bool { return s.needsPython() || s.needsHosts() })
	if len(steps) < 2 {
		t.Fatal("the tutorial has no steps for a laptop")
	}
	for _, step := range steps {
		step.check(t, env)
	}
}
