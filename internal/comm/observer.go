package comm

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// An observer logs and traces a communicator's calls, and counts them and their waits.
type observer struct {
	path   *setup.Path
	phases *trace.Phases // nil unless calls are traced
	// enabled says that logging or tracing is on. If it is false, calls skip record.
	enabled bool
	logged  map[planKey]bool
	calls   int64
	planRan bool // the call in progress has run the engine's last plan

	waitedForArrival time.Duration
	mostWaited       atomic.Int64 // the largest total that times has returned
	history          status.Recorder
}

// A planKey is what makes one plan distinct from another, for the log.
type planKey struct {
	kind        call.Kind
	method      string
	algorithm   coll.Choice
	compression string
}

// start is called once the communicator is connected.
func (o *observer) start(name string) {
	o.phases, o.logged = o.path.Job.Trace.NewPhases(name, o.path.Size()), map[planKey]bool{}
	o.path.Engine.Trace(o.phases)
	o.history.Start()
	o.enabled = o.phases != nil || o.path.Log.Core().Enabled(zap.InfoLevel)
}

// text is an error as this communicator's log and trace show it. It is empty for nil.
func (o *observer) text(err error) string {
	if err == nil {
		return ""
	}
	return o.path.Labels.Sprintf("%v", err)
}

// record writes a call that has ended to the trace and the log. Rank 0 logs each distinct plan once. At debug level, all ranks log every call.
func (o *observer) record(kind call.Kind, s call.Signature, err error) {
	log, size, planRan := o.path.Log, o.path.Size(), o.planRan
	o.planRan = false
	if err != nil || !planRan {
		fields := []zap.Field{zap.String("call", o.path.Labels.Text(s))}
		if err != nil {
			fields = append(fields, zap.String("error", o.text(err)))
		}
		o.phases.End(kind.String(), map[string]any{"call": fields[0].String}, o.text(err))
		log.Debug("call", fields...)
		return
	}
	p := o.path.Engine.Last()
	key := planKey{kind, p.MethodName(size), p.Algorithm(), p.Compression()}
	if o.phases != nil {
		args := map[string]any{"call": o.path.Labels.Text(p.Signature), "bytes": p.DataBytes(size), "method": key.method, "algorithm": key.algorithm.Name}
		if key.compression != "" {
			args["compression"] = key.compression
		}
		o.phases.End(kind.String(), args, "")
	}
	level, message := zap.DebugLevel, "call"
	if !o.logged[key] {
		o.logged[key], level, message = true, zap.InfoLevel, "plan"
	}
	if entry := log.Check(level, message); entry != nil && (o.path.Rank == 0 || log.Core().Enabled(zap.DebugLevel)) {
		transport := o.path.Transport()
		if key.algorithm.Name == "none" {
			transport = "none"
		}
		compression := zap.Skip()
		if key.compression != "" {
			compression = zap.String("compression", key.compression)
		}
		entry.Write(zap.String("call", o.path.Labels.Text(p.Signature)), zap.String("method", key.method), zap.String("algorithm", key.algorithm.Name),
			zap.String("transport", transport), compression, zap.String("why", key.algorithm.Why))
	}
}
