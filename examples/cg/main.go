// Solves Poisson's equation on a square by conjugate gradients: hiercoll run --layout 3,1,2 ./examples/cg
//
// Each rank has a strip of the grid's rows, and swaps the strip's edges with its
// neighbours while it works on the inside.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"

	"github.com/hiercoll/hiercoll/hier"
)

const (
	maxSide   = 8192
	tolerance = 1e-10 // of the residual, relative to the first
)

// A strip is one rank's rows. Its vectors have a halo row before and after them.
type strip struct {
	comm              *hier.Comm
	side, first, rows int
}

func main() {
	log.SetFlags(0)
	side := flag.Int("n", 128, "points along each side of the grid")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatalf("%q is not a flag: see -h", flag.Arg(0))
	}
	ctx := context.Background()
	c, err := hier.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(run(ctx, c, *side), c.Close()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, c *hier.Comm, side int) error {
	if side < c.Size() || side > maxSide {
		return fmt.Errorf("-n %d: each rank needs a row, so use %d to %d", side, c.Size(), maxSide)
	}
	s := strip{comm: c, side: side, first: side * c.Rank() / c.Size()}
	s.rows = side*(c.Rank()+1)/c.Size() - s.first

	// The right-hand side is made from a solution, so the answer is known.
	known, b := s.vector(), s.vector()
	for i := range s.own(known) {
		x, y := float64(i%side+1)/float64(side+1), float64(s.first+i/side+1)/float64(side+1)
		s.own(known)[i] = 16 * x * (1 - x) * y * (1 - y) * math.Cos(9*x*y)
	}
	if err := s.multiply(ctx, b, known); err != nil {
		return err
	}
	x, steps, err := s.solve(ctx, b)
	if err != nil {
		return err
	}
	worst := 0.0
	for i, value := range s.own(x) {
		worst = max(worst, math.Abs(value-s.own(known)[i]))
	}
	if worst, err = hier.AllreduceValue(ctx, c, worst, hier.Max); err == nil && c.Rank() == 0 {
		fmt.Printf("%d x %[1]d points on %d rank(s): converged in %d steps, largest error %.1e\n", side, c.Size(), steps, worst)
	}
	return err
}

func (s strip) vector() []float64                  { return make([]float64, (s.rows+2)*s.side) }
func (s strip) row(v []float64, row int) []float64 { return v[row*s.side:][:s.side] }
func (s strip) own(v []float64) []float64          { return v[s.side : len(v)-s.side] }

// multiply sets out to the five-point Laplacian of v, which is zero beyond the grid.
func (s strip) multiply(ctx context.Context, out, v []float64) (err error) {
	var halos []*hier.Request
	if above := s.comm.Rank() - 1; above >= 0 {
		halos = append(halos, hier.StartSendRecv(ctx, s.comm, s.row(v, 0), above, s.row(v, 1), above, 0))
	}
	if below := s.comm.Rank() + 1; below < s.comm.Size() {
		halos = append(halos, hier.StartSendRecv(ctx, s.comm, s.row(v, s.rows+1), below, s.row(v, s.rows), below, 0))
	}
	for row := 2; row < s.rows; row++ {
		s.multiplyRow(out, v, row)
	}
	for _, halo := range halos {
		err = errors.Join(err, halo.Wait())
	}
	s.multiplyRow(out, v, 1)
	s.multiplyRow(out, v, s.rows)
	return err
}

func (s strip) multiplyRow(out, v []float64, row int) {
	above, here, below, result := s.row(v, row-1), s.row(v, row), s.row(v, row+1), s.row(out, row)
	for i := range here {
		result[i] = 4*here[i] - above[i] - below[i]
		if i > 0 {
			result[i] -= here[i-1]
		}
		if i+1 < s.side {
			result[i] -= here[i+1]
		}
	}
}

func (s strip) dot(ctx context.Context, a, b []float64) (float64, error) {
	sum, b := 0.0, s.own(b)
	for i, value := range s.own(a) {
		sum += value * b[i]
	}
	return hier.AllreduceValue(ctx, s.comm, sum, hier.Sum)
}

func (s strip) solve(ctx context.Context, residual []float64) (x []float64, steps int, err error) {
	x, direction, product := s.vector(), s.vector(), s.vector()
	copy(direction, residual)
	squared, err := s.dot(ctx, residual, residual)
	for goal := squared * tolerance * tolerance; err == nil && squared > goal; steps++ {
		if err := s.multiply(ctx, product, direction); err != nil {
			return nil, steps, err
		}
		var curvature float64
		if curvature, err = s.dot(ctx, direction, product); err != nil {
			break
		}
		for i := s.side; i < len(x)-s.side; i++ {
			x[i] += squared / curvature * direction[i]
			residual[i] -= squared / curvature * product[i]
		}
		before := squared
		squared, err = s.dot(ctx, residual, residual)
		for i := s.side; i < len(x)-s.side; i++ {
			direction[i] = residual[i] + squared/before*direction[i]
		}
	}
	return x, steps, err
}
