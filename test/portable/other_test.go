//go:build !linux

package portable

import (
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
)

func TestSeveralRanksAreRefusedOffLinux(t *testing.T) {
	if _, err := hier.Init(t.Context(), hier.WithRank(0, 2, "localhost:1")); err == nil || !strings.Contains(err.Error(), "run it on Linux") {
		t.Errorf("the error is %v", err)
	}
}
