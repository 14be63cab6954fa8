//go:build system && linux

package test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// countedCall makes the call that its first argument names, on a buffer of the length in its second.
var countedCall = guestRank("counted", func(ctx context.Context, c *hier.Comm, args []string) (err error) {
	count := sumOf(args[1], "KiB=") << 10 / 4
	dst, src := make([]int32, count), make([]int32, count)
	switch args[0] {
	case "Allreduce in place":
		dst = src
	case "Allreduce from Alloc":
		if src, err = hier.Alloc[int32](ctx, c, 2*count); err != nil {
			return err
		}
		dst, src = src[:count], src[count:]
	}
	for i := range src {
		src[i] = int32(i)
	}
	before, want := engineCopied(c), func(i int) int { return i * c.Size() }
	if block := count / c.Size(); args[0] == "Allgather" {
		err, want = hier.Allgather(ctx, c, dst, src[:block]), func(i int) int { return i % block }
	} else {
		err = hier.Allreduce(ctx, c, dst, src, hier.Sum)
	}
	fmt.Println("engine copied", engineCopied(c)-before)
	for i, got := range dst {
		if got != int32(want(i)) {
			return errors.Join(err, fmt.Errorf("element %d is %d", i, got))
		}
	}
	return err
})

// The figures of docs/performance.md.
func TestGuestCosts(t *testing.T) {
	needGuest(t)
	type costs struct{ roundTrips, transportCopies, allCopies, requests, calls float64 }
	for _, c := range []struct {
		layout, call string
		kib          int
		most         costs
	}{
		// An Allreduce may take a quarter of the round trips of a protocol that waits in every step: 6.3, 7.4 and 50.
		{"2,2", "Allreduce", 16 << 10, costs{1.5, 0.001, 3.01, 28, 48}},
		{"1,1", "Allreduce", 16 << 10, costs{1.8, 0.001, 1.01, 28, 48}},
		{"1,1", "Allreduce in place", 16 << 10, costs{1.8, 0.001, 1.01, 28, 48}},
		{"1,1", "Allreduce from Alloc", 16 << 10, costs{1.8, 0.001, 1.01, 28, 48}},
		{"16x1", "Allreduce", 2 << 10, costs{12.5, 0.005, 0.54, 240, 400}},
		// Its places are granted only once a slot is free, so a late rank can cost each chunk a wait.
		{"4x1", "Allgather", 4 << 10, costs{6, 0.002, 1.67, 66, 110}},
	} {
		t.Run(c.layout+" "+c.call, func(t *testing.T) {
			log := runGuestJob(t, c.layout, []string{"HIER_NET=verbs", "HIER_LOG=info"}, append(slices.Clone(countedCall), c.call, fmt.Sprint("KiB=", c.kib))...)
			testkit.Contains(t, log, `"relaxed_ordering": true`)
			sent := float64(sumOf(log, `"sent":`))
			per := func(label string, unit float64) float64 { return float64(sumOf(log, label)) * unit / sent }
			got := costs{per(`"round_trips":`, 1<<20), per(`"copied":`, 1), 0, per(`"work_requests":`, 1<<20), per(`"cgo_calls":`, 1<<20)}
			got.allCopies = got.transportCopies + per("engine copied", 1)
			t.Logf("%.4g round trips, %.0f work requests and %.0f cgo calls per MiB; %.4f copies per byte in the transport, and %.3f in all",
				got.roundTrips, got.requests, got.calls, got.transportCopies, got.allCopies)
			if most := c.most; sent < float64(c.kib<<10) || got.roundTrips > most.roundTrips || got.transportCopies > most.transportCopies ||
				got.allCopies > most.allCopies || got.requests > most.requests || got.calls > most.calls {
				t.Errorf("the most allowed is %+v", most)
			}
		})
	}
}

// engineCopied is how many bytes a rank's collectives have copied, apart from what its transports copy.
func engineCopied(c *hier.Comm) int64 {
	return reflect.ValueOf((*comm.Comm)(c).Path().Engine).Elem().FieldByName("meter").FieldByName("Copied").Int()
}
