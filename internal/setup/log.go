package setup

import (
	"os"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/hiercoll/hiercoll/internal/phrase"
)

func newLogger(userLog *zap.Logger, levelName string, labels *phrase.Labels) *zap.Logger {
	if userLog != nil {
		return userLog
	}
	level, err := zapcore.ParseLevel(levelName)
	if err != nil { // it is off
		return zap.NewNop()
	}
	core := zapcore.NewCore(zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), zapcore.Lock(os.Stderr), level)
	if labels != nil {
		core = groupCore{Core: core, labels: labels}
	}
	return zap.New(core).Named("hiercoll")
}

// A groupCore begins each entry's fields with the name that the group has by then.
type groupCore struct {
	zapcore.Core
	labels *phrase.Labels
	fields []zap.Field
}

func (c groupCore) With(fields []zap.Field) zapcore.Core {
	c.fields = slices.Concat(c.fields, fields)
	return c
}

func (c groupCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c groupCore) Write(entry zapcore.Entry, fields []zap.Field) error {
	return c.Core.Write(entry, slices.Concat([]zap.Field{zap.String("group", c.labels.Name())}, c.fields, fields))
}
