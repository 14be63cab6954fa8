// Package test holds the tests that run whole jobs as real processes.
//
// Those with the build tag `system` need more than Go (root, launchers, much
// memory or much time), and run with `go test -tags system ./test/...`.
package test
