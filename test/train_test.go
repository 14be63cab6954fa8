package test

import (
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func numbers(pattern, text string) (found []float64) {
	for _, match := range testkit.Matches(pattern, text) {
		x, _ := strconv.ParseFloat(match, 64)
		found = append(found, x)
	}
	return found
}

func compareTraining(t *testing.T, together, alone string, ranks int, leastAccuracy float64) {
	t.Helper()
	weights, accuracy := testkit.Matches(`has weights (\w+)`, together), numbers(`accuracy ([\d.]+)%`, together)
	if len(weights) != ranks || len(slices.Compact(weights)) != 1 || len(accuracy) != 1 || accuracy[0] < leastAccuracy {
		t.Fatalf("the ranks did not all learn the same:\n%s", together)
	}
	furthest, reference := 0.0, numbers(`loss ([\d.]+)`, alone)
	for step, loss := range numbers(`loss ([\d.]+)`, together)[:20] {
		furthest = max(furthest, math.Abs(loss-reference[step]))
	}
	if t.Logf("accuracy %v%%; the first 20 losses are within %.1g of one rank's", accuracy[0], furthest); furthest > 1e-4 {
		t.Error("that is more than rounding")
	}
}

func TestTrainingOnSimulatedNodesMatchesOneRank(t *testing.T) {
	hiercoll, train := testkit.Build(t, "cmd/hiercoll"), testkit.Build(t, "examples/train")
	alone := testkit.MustRun(t, nil, train, "--log-every", "1")
	compareTraining(t, testkit.MustRun(t, nil, hiercoll, "run", "--layout", "3,2", train, "--log-every", "1"), alone, 5, 95)
	if accuracy := numbers(`accuracy ([\d.]+)%`, testkit.MustRun(t, nil, hiercoll, "run", "-n", "2", train, "--bfloat16")); accuracy[0] < 95 {
		t.Errorf("with bfloat16 the accuracy is %v", accuracy)
	}
}

func TestKilledTrainingResumesToTheSameWeights(t *testing.T) {
	hiercoll, train := testkit.Build(t, "cmd/hiercoll"), testkit.Build(t, "examples/train")
	run := func(dir string) *testkit.Process {
		return testkit.Start(t, nil, hiercoll, "run", "--layout", "2,1", "--max-restarts", "1", "sh", "-c", `echo "rank $HIER_RANK pid $$"; exec "$@"`, "sh",
			train, "--epochs", "4", "--log-every", "10", "--checkpoint-every", "7", "--checkpoint", filepath.Join(dir, "state"))
	}
	dir := t.TempDir()
	broken := run(dir)
	broken.Await("step 30 ")
	if err := syscall.Kill(int(numbers(`rank 0 pid (\d+)`, broken.Output())[0]), syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	unbroken := run(t.TempDir())
	broken.Ends(testkit.AnyStatus, "restart 1 of 1", "resuming after step")
	unbroken.Wait()
	if weights := testkit.Matches(`has weights (\w+)`, broken.Output()+unbroken.Output()); len(weights) != 6 || len(slices.Compact(weights)) != 1 {
		t.Errorf("the weights differ:\n%s\n%s", broken.Output(), unbroken.Output())
	}
}

func TestTrainingRefusesBadInput(t *testing.T) {
	train, dir := testkit.Build(t, "examples/train"), t.TempDir()
	other := testkit.WriteFile(t, filepath.Join(dir, "train-images-idx3-ubyte.gz"), "<html>")
	for args, want := range map[string]string{
		"--data " + dir + "/none": "dataset-fashion-mnist", "--data " + dir: "not a whole, gzipped IDX file", "--batch 0": "positive number",
		"--checkpoint " + other: "is not a checkpoint", "--checkpoint " + dir + "/a/b": "a folder that exists", "--rate 1e30": "lower --rate",
	} {
		testkit.Start(t, nil, append([]string{train}, strings.Fields(args)...)...).Ends(1, want)
	}
}
