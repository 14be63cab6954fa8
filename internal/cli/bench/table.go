package bench

import (
	"fmt"
	"strconv"
	"strings"
)

// A column is one of the measurements that stand side by side.
type column struct {
	title string
	of    func(Row) *Result
}

func columnsOf(outOfPlace, compareSHM bool) []column {
	inPlace := func(r Row) *Result { return r.InPlace }
	switch {
	case compareSHM:
		return []column{{"shared memory on", inPlace}, {"shared memory off", func(r Row) *Result { return r.WithoutSHM }}}
	case outOfPlace:
		return []column{{"out-of-place", func(r Row) *Result { return r.OutOfPlace }}, {"in-place", inPlace}}
	}
	return []column{{"in-place", inPlace}}
}

func (r *Report) comparesSHM() bool { return strings.HasPrefix(r.columns[0].title, "shared") }

func (r *Report) title() string {
	memory := "ordinary slices"
	if r.Alloc {
		memory = "memory from Alloc"
	}
	if r.GPU != nil {
		memory = r.GPU.describe(r.Alloc)
	}
	return fmt.Sprintf("%s, %d rank(s) on %d node(s), %s", r.Collective, r.Ranks, r.Nodes, memory)
}

const (
	rowFormat    = "%11v %12v %10v %6v %5v"
	resultFormat = " %10v %7v %7v %6v"
)

func (r *Report) heading() string {
	titles := fmt.Sprintf("#"+rowFormat, "", "", "", "", "")
	names := fmt.Sprintf("#"+rowFormat, "size", "count", "type", "redop", "root")
	units := fmt.Sprintf("#"+rowFormat, "(B)", "(elements)", "", "", "")
	for _, c := range r.columns {
		titles += fmt.Sprintf("%34s", c.title+strings.Repeat(" ", (28-len(c.title))/2))
		names += fmt.Sprintf(resultFormat, "time", "algbw", "busbw", "#wrong")
		units += fmt.Sprintf(resultFormat, "(us)", "(GB/s)", "(GB/s)", "")
	}
	if r.comparesSHM() {
		names += "  off/on"
	}
	return fmt.Sprintf("# %s\n# %s; kernels: %s; transport: %s\n#\n%s\n%s  plan\n%s\n",
		r.title(), r.CPU, r.Kernels, r.Transport, strings.TrimRight(titles, " "), names, strings.TrimRight(units, " "))
}

func (r *Report) line(row Row) string {
	text := fmt.Sprintf(" "+rowFormat, row.Bytes, row.Count, row.Type, row.Op, row.Root)
	for _, c := range r.columns {
		result, wrong := c.of(row), "N/A"
		if result.Wrong != nil {
			wrong = strconv.Itoa(*result.Wrong)
		}
		text += fmt.Sprintf(resultFormat, decimals(result.Microseconds), decimals(result.AlgBW), decimals(result.BusBW), wrong)
	}
	if r.comparesSHM() {
		text += fmt.Sprintf("%8.1f", row.WithoutSHM.Microseconds/row.InPlace.Microseconds)
	}
	text += "  " + strings.TrimSuffix(row.InPlace.Method+"/"+row.InPlace.Algorithm, "/none")
	return strings.TrimSuffix(text+"/"+row.InPlace.Compression, "/") + "\n"
}

func decimals(x float64) string { return strconv.FormatFloat(x, 'f', 2, 64) }

func (r *Report) footer() string {
	total, verdict := 0.0, "OK"
	for _, row := range r.Rows {
		total += row.InPlace.BusBW
	}
	if r.wrong() > 0 {
		verdict = "FAILED"
	} else if r.Rows[0].InPlace.Wrong == nil {
		verdict = "(not checked)"
	}
	return fmt.Sprintf("# Out of bounds values : %d %s\n# Avg bus bandwidth    : %.4g\n", r.wrong(), verdict, total/float64(len(r.Rows)))
}

// Table returns the report as Run printed it.
func (r *Report) Table() string {
	var text strings.Builder
	text.WriteString(r.heading())
	for _, row := range r.Rows {
		text.WriteString(r.line(row))
	}
	return text.String() + r.footer()
}
