package config

import (
	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/host"
)

// Options is what a program passes to Init or Dup.
type Options struct {
	Given  Given
	Logger *zap.Logger

	// The rest is for hiercoll's own tools and tests.

	// Places stands in for where each rank runs.
	Places []host.Place
}

// Set returns the option that gives a setting a value.
func Set(name, text string) func(*Options) {
	return func(o *Options) { o.Given[name] = Entry{text, "option"} }
}
