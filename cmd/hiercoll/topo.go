package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
	"github.com/hiercoll/hiercoll/topo"
)

func topoCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "topo", Short: "Show this machine's CPUs, caches, NUMA nodes, network devices and GPUs", Args: cobra.NoArgs}
	root := cmd.Flags().String("root", "/", "read the recorded machine whose sys folder lies here")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		machine, err := topo.Read(*root)
		if err != nil {
			return err
		}
		described := withGPUs(machine, *root)
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), described)
		}
		_, err = fmt.Fprint(cmd.OutOrStdout(), tree(machine), described.gpuLines())
		return err
	}
	return cmd
}

type cpuLevel struct {
	name string
	of   func(topo.CPU) int
}

func tree(m *topo.Machine) string {
	levels := []cpuLevel{
		{"package", func(c topo.CPU) int { return c.Package }},
		{"NUMA node", func(c topo.CPU) int { return c.NUMA }},
		{"L3", func(c topo.CPU) int { return c.L3 }},
		{"core", func(c topo.CPU) int { return c.Core }},
	}
	// Machines differ in which level holds which: the one with fewer groups goes outside.
	levels = slices.DeleteFunc(levels, func(l cpuLevel) bool { return slices.Max(l.groups(m.CPUs)) == topo.None })
	slices.SortStableFunc(levels, func(a, b cpuLevel) int { return len(a.groups(m.CPUs)) - len(b.groups(m.CPUs)) })

	var text strings.Builder
	fmt.Fprintf(&text, "machine: %d CPUs, of which this process may use %s\n", len(m.CPUs), cpulist.Format(m.Allowed))
	branch(&text, m.CPUs, levels, "  ")
	for _, node := range m.NUMANodes {
		if !slices.ContainsFunc(m.CPUs, func(c topo.CPU) bool { return c.NUMA == node }) {
			fmt.Fprintf(&text, "  NUMA node %d: memory only\n", node)
		}
	}
	for _, nic := range m.NICs {
		fmt.Fprintf(&text, "  NIC %s%s\n", printable(nic.Name), onNode(nic.NUMA))
	}
	for _, device := range m.RDMA {
		fmt.Fprintf(&text, "  RDMA device %s%s\n", printable(device.Name), onNode(device.NUMA))
		for _, port := range m.Ports {
			if port.Device == device.Name {
				fmt.Fprintf(&text, "    port %s\n", printable(fmt.Sprintf("%v: %s, %s, %g Gbit/s", port, port.State, port.Link, port.Gbps)))
			}
		}
	}
	return text.String()
}

func onNode(numa int) string {
	if numa == topo.None {
		return ""
	}
	return fmt.Sprintf(", on NUMA node %d", numa)
}

func (l cpuLevel) groups(cpus []topo.CPU) (ids []int) {
	for _, cpu := range cpus {
		ids = append(ids, l.of(cpu))
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func branch(text *strings.Builder, cpus []topo.CPU, levels []cpuLevel, indent string) {
	if len(levels) == 0 {
		return
	}
	for _, id := range levels[0].groups(cpus) {
		inside := slices.DeleteFunc(slices.Clone(cpus), func(c topo.CPU) bool { return levels[0].of(c) != id })
		if id == topo.None {
			branch(text, inside, levels[1:], indent)
			continue
		}
		ids := cpuLevel{of: func(c topo.CPU) int { return c.ID }}.groups(inside)
		fmt.Fprintf(text, "%s%s %d: CPUs %s\n", indent, levels[0].name, id, cpulist.Format(ids))
		branch(text, inside, levels[1:], indent+"  ")
	}
}
