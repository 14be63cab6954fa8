package setup_test

import (
	"context"
	"errors"
	"regexp"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/topo"
)

func needNoRDMA(t *testing.T) {
	if machine, err := topo.Read("/"); err != nil || len(machine.RDMA) > 0 {
		t.Skip("it needs a machine with no RDMA device")
	}
}

func TestVerbsWithoutADeviceSaysWhatIsMissing(t *testing.T) {
	needNoRDMA(t)
	says := regexp.MustCompile("HIER_NET=verbs cannot run: .*(no RDMA device|libibverbs cannot be loaded|built without cgo)")
	dup := func(ctx context.Context, c *hier.Comm) error {
		_, err := c.Dup(ctx, hier.WithSetting("HIER_NET", "verbs"))
		return err
	}
	for _, layout := range []string{"1", "2", "2,1"} {
		for _, atInit := range []string{"verbs", "auto"} {
			errs, err := hiertest.Errors(t.Context(), layout, dup, hier.WithSetting("HIER_NET", atInit))
			if err != nil {
				t.Fatal(err)
			}
			for rank, err := range errs {
				if !errors.Is(err, hier.ErrInvalid) || !says.MatchString(err.Error()) {
					t.Errorf("rank %d of %s, started with %s: %v", rank, layout, atInit, err)
				}
			}
		}
	}
}

func TestLookingForVerbsCostsNoMessageWithoutADevice(t *testing.T) {
	needNoRDMA(t)
	messages := map[string]int64{}
	for _, net := range []string{"tcp", "auto"} {
		hiertest.Run(t, "1,1", func(ctx context.Context, c *hier.Comm) error {
			_, err := c.Split(ctx, 0, 0)
			if c.Rank() == 0 {
				messages[net] = c.Stats().Messages
			}
			return err
		}, hier.WithSetting("HIER_NET", net))
	}
	if messages["auto"] != messages["tcp"] || messages["tcp"] == 0 {
		t.Errorf("messages in Init and Split: %v", messages)
	}
}
