package comm

import (
	"fmt"
	"os"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/hiercoll/hiercoll/internal/fault"
)

func newLogger(userLog *zap.Logger, levelName string, labels *fault.Labels) *zap.Logger {
	if userLog != nil {
		return userLog
	}
	level, err := zapcore.ParseLevel(levelName)
	if err != nil { // it is off
		return zap.NewNop()
	}
	core := zapcore.NewCore(zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), zapcore.Lock(os.Stderr), level)
	if labels != nil {
		core = labelledCore{core.With([]zap.Field{zap.String("group", labels.Group)}), labels}
	}
	return zap.New(core).Named("hiercoll")
}

// A labelledCore logs ranks by their labels.
type labelledCore struct {
	zapcore.Core
	labels *fault.Labels
}

func (c labelledCore) With(fields []zap.Field) zapcore.Core {
	return labelledCore{c.Core.With(c.relabel(fields)), c.labels}
}

func (c labelledCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

func (c labelledCore) Write(entry zapcore.Entry, fields []zap.Field) error {
	entry.Message = c.labels.Text(entry.Message)
	return c.Core.Write(entry, c.relabel(fields))
}

func (c labelledCore) relabel(fields []zap.Field) []zap.Field {
	fields = slices.Clone(fields)
	for i, field := range fields {
		switch {
		case field.Key == "rank":
			fields[i] = zap.Int(field.Key, c.labels.Rank(int(field.Integer)))
		case field.Type == zapcore.StringType:
			fields[i] = zap.String(field.Key, c.labels.Text(field.String))
		case field.Type == zapcore.StringerType || field.Type == zapcore.ErrorType:
			fields[i] = zap.String(field.Key, c.labels.Text(fmt.Sprint(field.Interface)))
		}
	}
	return fields
}
