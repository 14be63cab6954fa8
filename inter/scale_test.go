//go:build system

package inter_test

import "testing"

func TestFourThousandNodes(t *testing.T) {
	checkCosts(t, 4096, false)
	checkCosts(t, 1024, true) // a ring of 4096 takes 33 million messages
}
