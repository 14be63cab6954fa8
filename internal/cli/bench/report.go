package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

const (
	// format is the version of the JSON. Fields may be added within a version.
	format = 1
	// maxReportBytes holds the most sizes of several types and operations.
	maxReportBytes  = 256 << 20
	maxMicroseconds = 365 * 24 * 3600 * 1e6
)

// A Report is the results of one benchmark. Users keep its JSON, so no field may change.
type Report struct {
	Format     int    `json:"format"`
	Collective string `json:"collective"`
	Ranks      int    `json:"ranks"`
	Nodes      int    `json:"nodes"`
	CPU        string `json:"cpu"`
	Kernels    string `json:"kernels"`
	Transport  string `json:"transport"`
	Alloc      bool   `json:"alloc"`
	GPU        *GPU   `json:"gpu,omitempty"`
	Rows       []Row  `json:"rows"`

	columns []column
}

// A Row is the results at one size.
type Row struct {
	Bytes int    `json:"bytes"`
	Count int64  `json:"count"`
	Type  string `json:"type"`
	Op    string `json:"op"`   // none, unless the collective reduces
	Root  int    `json:"root"` // -1, unless it has one

	OutOfPlace *Result `json:"out_of_place,omitempty"`
	InPlace    *Result `json:"in_place,omitempty"`
	WithoutSHM *Result `json:"in_place_shm_off,omitempty"`
}

// A Result is one measurement.
type Result struct {
	// Microseconds is the mean of the ranks' medians, and Slowest the longest of them. GPU calls have no Slowest.
	Microseconds float64 `json:"time_us"`
	Slowest      float64 `json:"slowest_us,omitempty"`
	// AlgBW is the size over the time, in GB/s. BusBW scales it to what each link must carry.
	AlgBW     float64 `json:"algbw"`
	BusBW     float64 `json:"busbw"`
	Wrong     *int    `json:"wrong"` // nil if unchecked
	Method    string  `json:"method"`
	Algorithm string  `json:"algorithm"`
	// With a Compression, an element is Wrong only if it is off by more than that codec's bound.
	Compression string `json:"compression,omitempty"`
}

func newReport(ctx context.Context, c *hier.Comm, p *Plan) (*Report, error) {
	nodes := []int{1 - min(1, c.LocalRank())}
	if err := hier.Allreduce(ctx, c, nodes, nodes, hier.Sum); err != nil {
		return nil, err
	}
	r := &Report{
		Format: format, Collective: strings.ToLower(p.kind.String()), Ranks: c.Size(), Nodes: nodes[0],
		CPU: host.CPUName(), Kernels: kernel.InstructionSet(), Alloc: p.Alloc,
		columns: columnsOf(!p.InPlaceOnly && !p.CompareSHM, p.CompareSHM),
	}
	if c.Rank() == 0 {
		explanation, err := c.Explain(hier.Call{Collective: "barrier"})
		if err != nil {
			return nil, err
		}
		r.Transport = explanation.Transport.Name
	}
	return r, nil
}

func newRow(s call.Signature, ranks int) Row {
	row := Row{Bytes: s.Bytes(ranks), Count: s.Count, Type: s.Type.String(), Op: "none", Root: -1}
	switch {
	case s.Kind == call.Barrier:
		row.Type = "none"
	case s.Kind.Reduces():
		row.Op = strings.ToLower(s.Op.String())
	}
	if s.Kind.Rooted() {
		row.Root = int(s.Root)
	}
	return row
}

func newResult(s call.Signature, ranks int, microseconds float64) *Result {
	r := &Result{Microseconds: microseconds, AlgBW: float64(s.Bytes(ranks)) / max(microseconds, 1e-3) / 1e3}
	switch others := float64(ranks-1) / float64(ranks); s.Kind {
	case call.Allreduce:
		r.BusBW = r.AlgBW * 2 * others
	case call.PingPong: // the time is that of a round trip
		r.BusBW = r.AlgBW * 2
	case call.Allgather, call.ReduceScatter, call.Gather, call.Scatter, call.Alltoall:
		r.BusBW = r.AlgBW * others
	default:
		r.BusBW = r.AlgBW
	}
	return r
}

func (r *Report) wrong() (count int) {
	for _, row := range r.Rows {
		for _, c := range r.columns {
			if wrong := c.of(row).Wrong; wrong != nil {
				count += *wrong
			}
		}
	}
	return count
}

// Err returns an error if any result was wrong.
func (r *Report) Err() error {
	if wrong := r.wrong(); wrong > 0 {
		return fmt.Errorf("%d elements were wrong: please report this, with the command and the table", wrong)
	}
	return nil
}

// Write saves the report as JSON.
func (r *Report) Write(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return textfile.Write(path, append(text, '\n'))
}

// ReadReport opens what Write saved.
func ReadReport(path string) (*Report, error) {
	text, err := textfile.Read(path, maxReportBytes)
	if err != nil {
		return nil, err
	}
	r := new(Report)
	err = json.Unmarshal([]byte(text), r)
	switch {
	case r.Format > format:
		return nil, fmt.Errorf("%s has format %d and this hiercoll reads up to %d: use a newer one", path, r.Format, format)
	case err != nil:
		return nil, fmt.Errorf("%s is not from `hiercoll bench --json`: %w", path, err)
	case r.Format < 1 || len(r.Rows) == 0:
		return nil, fmt.Errorf("%s is not from `hiercoll bench --json`: it has no format or no rows", path)
	}
	r.columns = columnsOf(r.Rows[0].OutOfPlace != nil, r.Rows[0].WithoutSHM != nil)
	for i, row := range r.Rows {
		for _, c := range r.columns {
			if c.of(row) == nil {
				return nil, fmt.Errorf("%s: row %d has no %s result; plot each benchmark's file alone", path, i+1, c.title)
			}
			if time := c.of(row).Microseconds; time < 0 || time > maxMicroseconds || row.Bytes < 0 || int64(row.Bytes) > call.MaxBytes {
				return nil, fmt.Errorf("%s: row %d has %d bytes in %g µs: a size must be 0 to 128 TiB and a time 0 to a year; "+
					"run the benchmark again", path, i+1, row.Bytes, time)
			}
		}
	}
	return r, nil
}
