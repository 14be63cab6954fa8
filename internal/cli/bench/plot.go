package bench

import (
	"bytes"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
)

// A Curve is times in microseconds, by size in bytes.
type Curve struct {
	Name   string
	Points plotter.XYs
}

// CheckPlotPath says whether a plot can be saved in a file of that name.
func CheckPlotPath(path string) error {
	if !slices.Contains([]string{".svg", ".png", ".pdf"}, strings.ToLower(filepath.Ext(path))) {
		return fmt.Errorf("cannot tell the format of the plot %q: end its name in .svg, .png or .pdf", path)
	}
	return nil
}

// Plot draws the report's times.
func (r *Report) Plot(path string) error {
	var curves []Curve
	for _, c := range r.columns {
		for i, row := range r.Rows {
			if i == 0 || row.Type != r.Rows[i-1].Type || row.Op != r.Rows[i-1].Op {
				curves = append(curves, Curve{Name: strings.ReplaceAll(row.Type+" "+row.Op+" ", "none ", "") + c.title})
			}
			last := &curves[len(curves)-1]
			last.Points = append(last.Points, plotter.XY{X: float64(row.Bytes), Y: c.of(row).Microseconds})
		}
	}
	return Draw(path, r.title(), curves)
}

// Draw saves curves on logarithmic axes, where a size of 0 stands at 1.
func Draw(path, title string, curves []Curve) error {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = printable(title), "message size (bytes)", "time (µs), lower is better"
	// Names follow their samples, since a viewer's font may be wider than the one that was measured.
	p.Legend.Left, p.Legend.XOffs, p.Legend.YOffs = true, 13*vg.Centimeter, vg.Centimeter/3
	p.Add(plotter.NewGrid())
	for nth, curve := range curves {
		points := slices.Clone(curve.Points)
		for i, point := range points {
			points[i] = plotter.XY{X: max(1, point.X), Y: max(1e-3, point.Y)}
		}
		line, marks, err := plotter.NewLinePoints(points)
		if err != nil {
			return err
		}
		if nth == 0 { // it stays black: the others are there to be compared with it
			line.Width *= 2
		} else {
			line.Color, line.Dashes = plotutil.Color(nth-1), plotutil.Dashes(nth)
		}
		marks.Color, marks.Shape = line.Color, plotutil.Shape(nth)
		p.Add(line, marks)
		p.Legend.Add(printable(curve.Name), line, marks)
	}
	logarithmic(&p.X, 4, func(size float64) string { return config.FormatSize(int(size)) })
	logarithmic(&p.Y, 10, func(time float64) string { return strconv.FormatFloat(time, 'f', -1, 32) })
	var image bytes.Buffer
	canvas, err := p.WriterTo(22*vg.Centimeter, 14*vg.Centimeter, strings.ToLower(strings.TrimPrefix(filepath.Ext(path), ".")))
	if err == nil {
		_, err = canvas.WriteTo(&image)
	}
	if err != nil {
		return err
	}
	return textfile.Write(path, image.Bytes())
}

// printable replaces the characters that XML forbids, and those that a terminal would act on.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text)
}

// logarithmic gives an axis a tick at each power of base.
func logarithmic(axis *plot.Axis, base float64, label func(float64) string) {
	first := math.Floor(math.Log(axis.Min) / math.Log(base))
	last := max(first+1, math.Ceil(math.Log(axis.Max)/math.Log(base)))
	var ticks plot.ConstantTicks
	for power := first; power <= last; power++ {
		ticks = append(ticks, plot.Tick{Value: math.Pow(base, power), Label: label(math.Pow(base, power))})
	}
	axis.Scale, axis.Tick.Marker, axis.Min, axis.Max = plot.LogScale{}, ticks, ticks[0].Value, ticks[len(ticks)-1].Value
}
