package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/topo"
)

func explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "explain [COLLECTIVE]",
		Short:   "Say how a call would run, why, and what it costs each rank",
		Long:    "Say how a call would run, why, and what it costs each rank. No cluster is needed.",
		Example: "  hiercoll explain allreduce --layout 6x4 --count 40000000",
	}
	var what hier.Call
	var device deviceFlag
	flags := cmd.Flags()
	flags.SortFlags = false
	layout := flags.String("layout", "2x4", "the nodes and their ranks: 4, 2x4, 3,1,2 or 2x4:cyclic")
	count := flags.String("count", "1M", "elements; where there is a block for each rank, in one block")
	flags.StringVar(&what.Counts, "counts", "", "each rank's elements, such as 3,0,7, for allgatherv and reducescatterv")
	flags.StringVarP(&what.Type, "datatype", "d", "float32", "the type of the elements")
	op := flags.StringP("op", "o", "sum", "the operation")
	flags.IntVarP(&what.Root, "root", "r", 0, "the root, where the call has one")
	flags.BoolVar(&what.Alloc, "alloc", false, "the buffers come from Alloc")
	flags.Var(&device, "device", deviceUsage)
	machine := flags.String("machine", "", "bind each node's ranks as on the machine whose sysfs is under this folder; / is this one")
	asJSON := flags.Bool("json", false, "print JSON")
	settings := addSettingFlags(flags)
	cmd.MarkFlagsMutuallyExclusive("count", "counts")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var nameErr, countErr error
		what.Collective, nameErr = oneCollective(args)
		if what.Count, countErr = config.ParseSize(*count); countErr != nil {
			countErr = fmt.Errorf("--count %.64q: use a whole number of elements, such as 40000000 or 64k", *count)
		}
		given, _ := settings.load() // Predict returns its error
		for _, warning := range given.Warnings {
			cmd.PrintErrln("hiercoll:", warning)
		}
		places, placeErr := placesOn(*machine, *layout)
		if err := errors.Join(nameErr, countErr, placeErr, what.Op.UnmarshalText([]byte(*op))); err != nil {
			return err
		}
		explanation, err := device.predict(*layout, what, settings.option(), func(o *config.Options) { o.Places = places })
		if err != nil {
			return errors.Unwrap(err) // without the name of the Go function
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), explanation)
		}
		_, err = fmt.Fprint(cmd.OutOrStdout(), explanation)
		return err
	}
	return cmd
}

// placesOn binds the ranks of each node as `hiercoll run` would on a machine.
func placesOn(root, layout string) ([]host.Place, error) {
	nodeOf, err := plan.ParseSpec(layout)
	if root == "" || err != nil {
		return nil, err
	}
	machine, err := topo.Read(root)
	if err != nil {
		return nil, err
	}
	nic := ""
	if i := slices.IndexFunc(machine.NICs, func(d topo.Device) bool { return d.NUMA != topo.None }); i >= 0 {
		nic = machine.NICs[i].Name
	}
	ranksOn := map[int][]int{}
	for rank, node := range nodeOf {
		ranksOn[node] = append(ranksOn[node], rank)
	}
	places := slices.Repeat([]host.Place{host.Unpinned}, len(nodeOf))
	for _, ranks := range ranksOn {
		if len(ranks) <= len(machine.Allowed) {
			for i, cpus := range host.Shares(machine, len(ranks)) {
				places[ranks[i]] = host.PlaceOf(machine, cpus, nic)
			}
		}
	}
	return places, nil
}
