package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// A Section is the findings about one node, or about the job.
type Section struct {
	Title    string    `json:"title"`
	Findings []Finding `json:"findings"`
	// Kernel is equal for nodes that are containers of one machine.
	Kernel string `json:"kernel,omitempty"`
}

// Job checks every node of a job, and the ways between them. Rank 0 gets the findings.
func Job(ctx context.Context, c *hier.Comm, settings *config.Config) (sections []Section, err error) {
	leaders, err := c.SplitType(ctx, hier.Leaders)
	if err != nil {
		return nil, err
	}
	if leaders != nil {
		own := Section{nodeTitle(c.LocalSize()), Machine(settings, nil, c.Size(), c.LocalSize()), host.BootID()}
		if settings.Node != "" {
			own.Kernel += "/" + settings.Node // these are apart on purpose
		}
		if sections, err = gather(ctx, leaders, own); err != nil {
			return nil, err
		}
	}
	// The others wait here, so that they take no CPU from the leaders.
	job := Section{Title: "job", Findings: checkNetwork(ctx, leaders, settings)}
	sum, err := checkSum(ctx, c)
	job.Findings = slices.Concat(job.Findings, checkContainers(sections), []Finding{sum})
	if c.Rank() == 0 {
		err = nil // the finding has it
	}
	return append(sections, job), err
}

func nodeTitle(ranks int) string {
	if ranks == 1 {
		return Hostname() + " (1 rank)"
	}
	return fmt.Sprintf("%s (%d ranks)", Hostname(), ranks)
}

func checkContainers(nodes []Section) []Finding {
	first := map[string]string{}
	for _, node := range nodes {
		if other, seen := first[node.Kernel]; seen {
			return []Finding{{"containers", Warn, fmt.Sprintf("%s and %s run under one kernel, but share no memory", other, node.Title),
				"run them as one user, and set " + config.SocketDir + " to a folder that both have"}}
		}
		first[node.Kernel] = node.Title
	}
	return nil
}

func gather(ctx context.Context, c *hier.Comm, own Section) ([]Section, error) {
	text, _ := json.Marshal(own) // strings cannot fail
	longest := []int{len(text)}
	if err := hier.Allreduce(ctx, c, longest, longest, hier.Max); err != nil {
		return nil, err
	}
	all := make([]byte, c.Size()*longest[0])
	if err := hier.Allgather(ctx, c, all, append(text, slices.Repeat([]byte{' '}, longest[0]-len(text))...)); err != nil {
		return nil, err
	}
	sections := make([]Section, c.Size())
	for i := range sections {
		if err := json.Unmarshal(all[i*longest[0]:][:longest[0]], &sections[i]); err != nil {
			return nil, err
		}
	}
	return sections, nil
}

// checkNetwork has every node send to every other, and times the ways between them.
func checkNetwork(ctx context.Context, leaders *hier.Comm, settings *config.Config) []Finding {
	if leaders.Size() < 2 {
		return nil
	}
	failed := func(err error) []Finding {
		return []Finding{{"reach", Fail, err.Error() + " (here, ranks count the nodes)", "let the nodes reach each other on all TCP ports, or set HIER_IFACE"}}
	}
	pairs, err := leaders.Dup(ctx, hier.WithSetting(config.Linear, "off"), hier.WithAlgorithm("allreduce", "pairwise"))
	if err != nil {
		return failed(err)
	}
	defer pairs.Close()
	const bytes = 8 << 20
	buffer := make([]float32, bytes/4)
	if err := hier.Allreduce(ctx, pairs, buffer, buffer, hier.Sum); err != nil {
		return failed(err)
	}
	var times [2]float64
	for i, count := range []int{1, len(buffer)} {
		times[i], err = bench.Time(ctx, leaders, 1, []int{50, 3}[i], func() {}, func() error {
			return hier.Allreduce(ctx, leaders, buffer[:count], buffer[:count], hier.Sum)
		})
		if err != nil {
			return failed(err)
		}
	}
	explanation, err := leaders.Explain(hier.Call{Collective: "barrier"})
	if err != nil {
		return failed(err)
	}
	nodes := float64(leaders.Size())
	return []Finding{
		{"reach", OK, fmt.Sprintf("each of %d nodes reaches every other", leaders.Size()), ""},
		checkTransport(explanation.Transport, settings),
		{"speed", OK, fmt.Sprintf("%.0f µs for a small Allreduce; %.2f Gbit/s a node for a large one", times[0], 2*(nodes-1)/nodes*8*bytes/times[1]/1e3), ""},
	}
}

func checkSum(ctx context.Context, c *hier.Comm) (Finding, error) {
	values := slices.Repeat([]int{c.Rank() + 1}, 1<<17)
	if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil {
		return Finding{"allreduce", Fail, err.Error(), "see the output of the rank that is named"}, err
	}
	right := []int{0}
	if want := c.Size() * (c.Size() + 1) / 2; slices.Min(values) == want && slices.Max(values) == want {
		right[0] = 1
	}
	err := hier.Allreduce(ctx, c, right, right, hier.Sum)
	if err != nil || right[0] != c.Size() {
		return Finding{"allreduce", Fail, fmt.Sprintf("only %d of %d ranks got the right sum", right[0], c.Size()), "please report this"}, err
	}
	return Finding{"allreduce", OK, fmt.Sprintf("all %d ranks got the right sum", c.Size()), ""}, nil
}
