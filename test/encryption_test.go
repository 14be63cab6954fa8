package test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// initWith gives each setting, written RANK:NAME=value, to that rank alone.
func initWith(ctx context.Context, settings []string) (*hier.Comm, error) {
	var options []hier.Option
	for _, setting := range settings {
		if own, isOwn := strings.CutPrefix(setting, os.Getenv("HIER_RANK")+":"); isOwn {
			name, value, _ := strings.Cut(own, "=")
			options = append(options, hier.WithSetting(name, value))
		}
	}
	return hier.Init(ctx, options...)
}

var askingRank = testkit.Register("asking", func(ctx context.Context, settings []string) error {
	c, err := initWith(ctx, settings)
	if err != nil {
		return err
	}
	defer c.Close()
	return hier.Barrier(ctx, c)
})

// whoAsks lists jobs of three ranks. All but the first encrypt.
var whoAsks = map[string][]string{
	"nobody":         nil,
	"rank 0":         {"0:HIER_ENCRYPT=on"},
	"rank 2":         {"2:HIER_ENCRYPT=on"},
	"against rank 0": {"0:HIER_ENCRYPT=off", "1:HIER_ENCRYPT=on"},
}

// A tap shows what is written to it to see, which may change it, and passes it on.
type tap struct {
	io.Writer
	see func(data []byte)
}

func (t tap) Write(data []byte) (int, error) {
	t.see(data)
	return t.Writer.Write(data)
}

// startThroughProxy starts three ranks that meet through a proxy. It shows see all that rank 0 sends.
func startThroughProxy(t *testing.T, settings []string, see func(data []byte)) (ranks testkit.Job) {
	proxy, root := testkit.Listen(t)
	forward := func(caller net.Conn) {
		defer caller.Close()
		if server, err := net.Dial("tcp", root); err == nil {
			go func() {
				defer server.Close()
				_, _ = io.Copy(server, caller)
			}()
			_, _ = io.Copy(tap{caller, see}, server)
		}
	}
	go func() {
		for caller, err := proxy.Accept(); err == nil; caller, err = proxy.Accept() {
			go forward(caller)
		}
	}()
	token := rand.Text()
	for rank, address := range []string{root, proxy.Addr().String(), proxy.Addr().String()} {
		env := []string{"HIER_SIZE=3", "HIER_RANK=" + strconv.Itoa(rank), "HIER_NODE=" + strconv.Itoa(rank), "HIER_ADDR=" + address, "HIER_TOKEN=" + token}
		ranks = append(ranks, testkit.Start(t, env, slices.Concat(askingRank, settings)...))
	}
	return ranks
}

func TestOneRankThatAsksHidesStartUp(t *testing.T) {
	for name, settings := range whoAsks {
		var seen atomic.Bool
		startThroughProxy(t, settings, func(data []byte) { seen.CompareAndSwap(false, bytes.Contains(data, []byte(`"Peers"`))) }).Ends(0)
		if seen.Load() != (settings == nil) {
			t.Errorf("%s: the table of ranks was seen: %v", name, seen.Load())
		}
	}
}

func TestAFlippedBitDuringInitNamesTheLink(t *testing.T) {
	// Only rank 0's welcome and table are one record each, and longer than a proof.
	ranks := startThroughProxy(t, []string{"0:HIER_ENCRYPT=on"}, func(data []byte) {
		const applicationData, header = 23, 5
		if len(data) > 100 && data[0] == applicationData && int(binary.BigEndian.Uint16(data[3:]))+header == len(data) {
			data[len(data)/2] ^= 1
		}
	})
	ranks.Ends(1, "on the link between rank 0 and rank ", "its data was changed on the way")
}

func TestEncryptionIsRefusedWhereItCannotHold(t *testing.T) {
	for _, k := range map[string]struct{ settings, want []string }{
		"RDMA":      {[]string{"0:HIER_NET=verbs"}, []string{"HIER_NET=verbs", "only TCP can be encrypted"}},
		"multicast": {[]string{"0:HIER_BCAST=multicast"}, []string{"HIER_BCAST=multicast", "only TCP can be encrypted"}},
	} {
		testkit.StartRanks(t, "2x1", nil, slices.Concat(askingRank, k.settings, []string{"1:HIER_ENCRYPT=on"})...).Ends(1, k.want...)
	}
}
