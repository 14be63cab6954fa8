//go:build !linux

package portable

import (
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
)

func TestSeveralRanksAreRefusedOffLinux(t *testing.T) {
	if _, err := hier.Init(t.Context(), hier.WithRank(0, 2, "localhost:1")); err == nil || !strings.Contains(err.Error(), "run it on Linux") {
		t.Errorf("the error is %v", err)
	}
}

func TestHiertestSkipsSeveralRanksOffLinux(t *testing.T) {
	t.Run("2x2", func(t *testing.T) {
		hiertest.Run(t, "2x2", hier.Barrier)
		t.Error("it has not skipped")
	})
}
