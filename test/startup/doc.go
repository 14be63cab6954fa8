// Package startup tests how jobs start and end: by hand, under `hiercoll run`,
// under other launchers, and in awkward environments.
//
// The tests with the build tag `system` need root and those launchers.
package startup
