package bench

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
)

// Run measures every call of the plan. Rank 0 writes the table as it goes, and a
// progress bar if terminal is not nil. Beside an error it returns what it has.
func (p *Plan) Run(ctx context.Context, c *hier.Comm, table, terminal io.Writer) (*Report, error) {
	report, err := newReport(ctx, c, p)
	if err != nil {
		return nil, err
	}
	m := &measurer{Plan: p, comm: c}
	defer m.release()
	if err := m.prepare(ctx); err != nil {
		return nil, err
	}
	if p.OnGPU {
		if report.GPU, err = m.prepareGPU(ctx); err != nil {
			return nil, err
		}
	}
	if c.Rank() != 0 {
		table, terminal = io.Discard, nil
	}
	_, _ = io.WriteString(table, report.heading()) // a closed pipe ends the process
	bar := NewProgress(terminal, len(p.calls))
	for _, s := range p.calls {
		row, err := m.row(ctx, s)
		bar.Hide()
		if err != nil {
			return report, err
		}
		report.Rows = append(report.Rows, row)
		_, _ = io.WriteString(table, report.line(row))
		bar.Step()
	}
	bar.Hide()
	_, _ = io.WriteString(table, report.footer())
	return report, nil
}

type measurer struct {
	*Plan
	comm, withoutSHM *hier.Comm
	gpu              *onGPU // nil on the host
	memory           []byte
	whole, separate  []byte // separate is the input of calls that are not in place
}

func (m *measurer) prepare(ctx context.Context) (err error) {
	longest := 0
	for _, s := range m.calls {
		longest = max(longest, s.Bytes(m.comm.Size()))
	}
	longest = (longest + 4095) &^ 4095
	bytes := 2 * longest
	if (m.InPlaceOnly || m.CompareSHM) && !needsTwoBuffers(m.kind) {
		bytes = longest
	}
	if need, have := int64(bytes)*int64(m.comm.LocalSize()), host.MemoryAvailable(); need > have {
		return fmt.Errorf("this node's buffers need %d MiB and it has %d MiB available: lower -e", need>>20, have>>20)
	}
	if m.CompareSHM {
		if m.withoutSHM, err = m.comm.Dup(ctx, hier.WithSharedMemory(false)); err != nil {
			return err
		}
		if m.comm, err = m.comm.Dup(ctx, hier.WithSharedMemory(true)); err != nil {
			return err
		}
	}
	if !m.Alloc || m.OnGPU {
		m.memory = make([]byte, bytes)
	} else if m.memory, err = hier.Alloc[byte](ctx, m.comm, bytes); err != nil {
		return err
	}
	m.whole, m.separate = m.memory[:longest], m.memory[longest:]
	return nil
}

// needsTwoBuffers is true of the calls that cannot work in place. They use two buffers in every column.
func needsTwoBuffers(kind call.Kind) bool { return kind == call.PingPong || kind == call.SendRecv }

func (m *measurer) release() {
	if m.gpu != nil {
		_ = m.gpu.Close() // the process is about to end
	} else if m.Alloc {
		_ = hier.Free(m.memory) // the process is about to end
	}
}

func (m *measurer) row(ctx context.Context, s call.Signature) (row Row, err error) {
	row = newRow(s, m.comm.Size())
	if !m.InPlaceOnly && !m.CompareSHM {
		if row.OutOfPlace, err = m.measure(ctx, m.comm, s, false); err != nil {
			return row, err
		}
	}
	if row.InPlace, err = m.measure(ctx, m.comm, s, true); err == nil && m.CompareSHM {
		row.WithoutSHM, err = m.measure(ctx, m.withoutSHM, s, true)
	}
	return row, err
}

func (m *measurer) measure(ctx context.Context, c *hier.Comm, s call.Signature, inPlace bool) (*Result, error) {
	k := oracle.Case{Signature: s, Size: c.Size(), Seed: uint64(s.Count)}
	dstLength, srcLength := k.Lengths()
	dst, src := s.InPlace(c.Rank(), m.whole[:s.Bytes(c.Size())])
	if !inPlace && s.Kind != call.Bcast && s.Kind != call.Multicast || needsTwoBuffers(s.Kind) {
		dst, src = m.whole[:dstLength], m.separate[:srcLength]
	}
	clear(dst) // or an earlier result could pass the check
	if m.OnGPU {
		return m.measureOnGPU(ctx, k, dst, src)
	}
	fill := k.Filler(c.Rank())
	mean, slowest, err := timeRanks(ctx, c, m.Warmups, cmp.Or(m.Iterations, Iterations(s.Bytes(c.Size()))),
		func() { fill(src) }, bind.Call(ctx, c, s, dst, src))
	if err != nil {
		return nil, err
	}
	result := newResult(s, c.Size(), mean)
	result.Slowest = slowest
	return m.complete(ctx, c, c.Explain, k, dst, result)
}

// complete adds the call's plan to a result, and the number of wrong elements on all ranks.
func (m *measurer) complete(ctx context.Context, c *hier.Comm, explain func(hier.Call) (*hier.Explanation, error), k oracle.Case, dst []byte, result *Result) (*Result, error) {
	if c.Rank() == 0 {
		explanation, err := explain(hier.Call{
			Collective: k.Kind.String(), Count: int(k.Count), Type: k.Type.String(), Op: hier.Op(k.Op), Root: int(k.Root), Alloc: m.Alloc,
		})
		if err != nil {
			return nil, err
		}
		result.Method, result.Algorithm, result.Compression = explanation.Method.Name, explanation.Algorithm.Name, explanation.Compression
		if roundings := len(explanation.Nodes); result.Compression != "" {
			if result.Algorithm == inter.Pairwise.Name {
				roundings = 2
			}
			k.Allow(result.Compression, roundings)
		}
	}
	if m.Check == 0 {
		return result, nil
	}
	tolerance := []float64{k.Tolerance}
	if err := hier.Bcast(ctx, c, tolerance, 0); err != nil {
		return nil, err
	}
	k.Tolerance = tolerance[0]
	wrong := []int{k.Wrong(c.Rank(), dst)}
	result.Wrong = &wrong[0]
	return result, hier.Allreduce(ctx, c, wrong, wrong, hier.Sum)
}

// Time returns each rank's median time for run, in microseconds, averaged over the
// ranks. Before each run comes prepare, and a barrier: an input that is left
// untouched stays in its readers' caches, and flatters shared memory.
func Time(ctx context.Context, c *hier.Comm, warmups, iterations int, prepare func(), run func() error) (float64, error) {
	mean, _, err := timeRanks(ctx, c, warmups, iterations, prepare, run)
	return mean, err
}

// timeRanks is Time, and also returns the longest of the ranks' medians.
func timeRanks(ctx context.Context, c *hier.Comm, warmups, iterations int, prepare func(), run func() error) (mean, slowest float64, err error) {
	times, epoch := make([]time.Duration, warmups+iterations), time.Now()
	runtime.GC() // or the collection that the buffers began would run on into the timing
	for i := range times {
		prepare()
		if err := hier.Barrier(ctx, c); err != nil {
			return 0, 0, err
		}
		start := time.Since(epoch)
		if err := run(); err != nil {
			return 0, 0, err
		}
		times[i] = time.Since(epoch) - start
	}
	// A rank that is done must not take the core from one that is still timing.
	if err := hier.Barrier(ctx, c); err != nil {
		return 0, 0, err
	}
	slices.Sort(times[warmups:])
	median := []float64{float64(times[warmups+iterations/2]) / float64(time.Microsecond)}
	medians := make([]float64, c.Size())
	err = hier.Allgather(ctx, c, medians, median)
	for _, each := range medians {
		mean += each / float64(c.Size())
	}
	return mean, slices.Max(medians), err
}
