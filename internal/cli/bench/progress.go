package bench

import (
	"io"

	"github.com/schollz/progressbar/v3"
)

// A Progress is a progress bar. Without a terminal it shows nothing.
type Progress struct{ bar *progressbar.ProgressBar }

// NewProgress shows a bar of so many steps, unless terminal is nil.
func NewProgress(terminal io.Writer, steps int) Progress {
	if terminal == nil {
		return Progress{progressbar.DefaultSilent(int64(steps))}
	}
	return Progress{progressbar.NewOptions(steps, progressbar.OptionSetWriter(flushingWriter{terminal}), progressbar.OptionShowCount(),
		progressbar.OptionSetPredictTime(false), progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish())}
}

// Step advances the bar, and shows it.
func (p Progress) Step() { _ = p.bar.Add(1) }

// Hide makes room for other output.
func (p Progress) Hide() { _ = p.bar.Clear() }

// A flushingWriter ends each write with a carriage return, so that a launcher passes it on at once.
type flushingWriter struct{ io.Writer }

func (w flushingWriter) Write(b []byte) (int, error) {
	_, err := w.Writer.Write(append(b[:len(b):len(b)], '\r'))
	return len(b), err
}
