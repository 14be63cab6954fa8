package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hiercoll/hiercoll/internal/cli/run"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// placement is the flags that say where ranks run.
type placement struct {
	flags            *pflag.FlagSet
	ranks            int
	layout, hostfile string
	bind, ssh, agent string
	hosts, exported  []string
	settings         settingFlags
}

// addPlacement adds the flags. Shorthand is that of --ranks, if it has one.
func addPlacement(flags *pflag.FlagSet, shorthand string) *placement {
	p := &placement{flags: flags}
	flags.SortFlags = false
	flags.IntVarP(&p.ranks, "ranks", shorthand, 0, "the number of ranks (-np works too)")
	flags.StringVar(&p.layout, "layout", "", "simulate nodes on this machine: 2x4, 3,1,2 or 2x4:cyclic")
	flags.StringArrayVarP(&p.hosts, "hosts", "H", nil, "start ranks over ssh: a:4,b:4")
	flags.StringVar(&p.hostfile, "hostfile", "", "a file of hosts, one a line: a:4 or a slots=4")
	flags.StringVar(&p.bind, "bind", run.BindAuto, "bind each rank to its share of the cores: auto (where there are enough), core or none")
	flags.StringVar(&p.ssh, "ssh", "ssh", "the shell command that reaches a host, with its options")
	flags.StringVar(&p.agent, "agent", "", "the path of hiercoll on the hosts (default: its path here)")
	flags.StringArrayVarP(&p.exported, "export", "x", nil, "give the ranks a variable: NAME or NAME=value")
	return p
}

func (p *placement) isGiven() bool {
	return slices.ContainsFunc([]string{"ranks", "layout", "hosts", "hostfile"}, p.flags.Changed)
}

// job describes the job, with so many ranks if no flag says.
func (p *placement) job(cmd *cobra.Command, defaultRanks int) (*run.Job, error) {
	j := &run.Job{
		Bind: strings.ToLower(strings.TrimSpace(p.bind)), SSH: strings.TrimSpace(p.ssh),
		Grace: run.DefaultGrace, Stdin: os.Stdin, Stdout: cmd.OutOrStdout(), Stderr: cmd.ErrOrStderr(),
	}
	if !slices.Contains([]string{run.BindAuto, run.BindCore, run.BindNone}, j.Bind) {
		return nil, fmt.Errorf("--bind %q: use auto, core or none", p.bind)
	}
	if j.SSH == "" {
		return nil, errors.New("--ssh is empty: name a command, such as ssh")
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	j.Agent = cmp.Or(p.agent, self)
	j.Program = j.Agent
	if err := p.place(j, defaultRanks); err != nil {
		return nil, err
	}
	return j, p.environ(j)
}

func (p *placement) place(j *run.Job, defaultRanks int) (err error) {
	counted := p.flags.Changed("ranks")
	if counted && (p.ranks < 1 || p.ranks > config.MaxRanks) {
		return fmt.Errorf("cannot start %d ranks: use 1 to %d", p.ranks, config.MaxRanks)
	}
	var slots run.Slots
	switch given := slices.DeleteFunc([]string{"layout", "hosts", "hostfile"}, func(name string) bool { return !p.flags.Changed(name) }); {
	case len(given) > 1:
		return fmt.Errorf("--%s and --%s both say where the ranks run: give one", given[0], given[1])
	case len(given) == 0 && !counted && defaultRanks == 0:
		return errors.New("say how many ranks to start, before the program: -n 4, --layout 2x4 or -H a:4,b:4")
	case len(given) == 0:
		j.NodeOf = make([]int, cmp.Or(p.ranks, defaultRanks))
		return nil
	case given[0] == "layout":
		if j.NodeOf, err = plan.ParseSpec(p.layout); err == nil && counted && p.ranks != len(j.NodeOf) {
			err = fmt.Errorf("layout %s has %d ranks, not %d: give only one of the two", p.layout, len(j.NodeOf), p.ranks)
		}
		return err
	case given[0] == "hosts":
		slots, err = run.ParseHosts(strings.Join(p.hosts, ","))
	default:
		slots, err = run.ReadHostfile(p.hostfile)
	}
	if err == nil && p.ranks > len(slots) {
		err = fmt.Errorf("the hosts take %d ranks, not %d: raise their counts, as in a:4,b:4", len(slots), p.ranks)
	}
	if err == nil {
		j.Hosts, j.NodeOf = slots[:cmp.Or(p.ranks, len(slots))].Place()
	}
	return err
}

// environ checks the settings before any rank starts, and passes them on.
func (p *placement) environ(j *run.Job) error {
	settings, err := p.settings.load()
	if err != nil {
		return err
	}
	if settings.Join != nil {
		_, _ = fmt.Fprintf(j.Stderr, "hiercoll: %s is ignored: only replacements can join a job that this command starts\n", config.Join)
	}
	j.SilenceLimit = config.HostLimit(settings.HostTimeout, settings.Timeout)
	if p.flags.Changed("min-ranks") {
		if settings.HostTimeout == config.Auto {
			j.Env = append(j.Env, config.HostTimeout+"="+run.ElasticHostTimeout.String())
		}
		if j.SilenceLimit > 0 && (settings.Timeout == 0 || settings.Timeout > j.SilenceLimit) { // Shrink waits so long for a majority
			j.SilenceLimit = settings.Timeout
		}
	}
	forwarded := p.settings.given()
	if len(j.Hosts) > 0 {
		j.Addr, j.LoginTimeout = settings.Addr, settings.Timeout
	}
	isDrained := textfile.IsPipe(settings.FilePath)
	if isDrained { // the ranks would find it empty
		j.Env = append(j.Env, config.File+"=")
	}
	if len(j.Hosts) > 0 || isDrained { // hosts have neither this environment nor, perhaps, the settings file
		forwarded = settings.Given
		delete(forwarded, config.File)
		for _, warning := range settings.Warnings {
			_, _ = fmt.Fprintln(j.Stderr, "hiercoll:", warning)
		}
	}
	for name, entry := range forwarded {
		j.Env = append(j.Env, name+"="+entry.Text)
	}
	for _, variable := range p.exported {
		value, isSet := os.LookupEnv(variable)
		switch name, _, hasValue := strings.Cut(variable, "="); {
		case slices.Contains([]string{config.Rank, config.Size, config.Restarts, config.Addr, config.Join, config.Token}, name):
			return fmt.Errorf("-x %s: hiercoll sets that itself; leave it out (with hosts, %s in the environment chooses where rank 0 listens)",
				name, config.Addr)
		case hasValue && name != "":
			j.Env = append(j.Env, variable)
		case isSet:
			j.Env = append(j.Env, variable+"="+value)
		default:
			return fmt.Errorf("-x %q: there is no such variable; set it, or write NAME=value", variable)
		}
	}
	return nil
}

// addRankFlag adds the flag by which startSelf tells a command that it is a rank.
func addRankFlag(cmd *cobra.Command) *bool {
	isRank := cmd.Flags().Bool("as-rank", false, "")
	_ = cmd.Flags().MarkHidden("as-rank") // it exists
	return isRank
}

// startSelf runs this same command as the ranks of a job, with some more flags.
func startSelf(cmd *cobra.Command, j *run.Job, more ...string) error {
	if slices.Contains(j.Env, config.File+"=") { // the file was a pipe, and its settings are in j.Env
		more = append(more, "--config=")
	}
	end := slices.Index(append(slices.Clone(os.Args), "--"), "--") // past it, they would not be flags
	j.Args = slices.Concat(os.Args[1:end], []string{"--as-rank"}, more, os.Args[end:])
	return start(cmd, j)
}

func start(cmd *cobra.Command, j *run.Job) error {
	status, err := j.Run(cmd.Context())
	if err != nil {
		cmd.PrintErrln("hiercoll:", err)
	}
	return exitStatus(status)
}
