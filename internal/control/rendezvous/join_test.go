package rendezvous

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
)

func needSupport(t *testing.T) {
	if err := sys.Supported(); err != nil {
		t.Skip(err)
	}
}

// A lastingStore is a store that outlives a job, as torchrun's does.
type lastingStore struct {
	mu    sync.Mutex
	value string
}

type rankStore struct {
	*lastingStore
	rank int
}

func (rankStore) Shared() string { return "" }

func (s rankStore) Share(_ context.Context, value string) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.rank == 0 {
		s.value = value
	}
	return s.value, nil
}

func TestAStaleStoreIsReadAgain(t *testing.T) {
	needSupport(t)
	old, _ := json.Marshal(rootInfo{IPs: []string{"127.0.0.1"}, Port: "0", Secret: "old"})
	store, ids := &lastingStore{value: string(old)}, map[string]int{}
	for range 2 {
		worlds, errs := make([]*World, 3), make([]error, 3)
		var ranks sync.WaitGroup
		for rank := range worlds {
			ranks.Go(func() {
				if rank == 0 {
					time.Sleep(50 * time.Millisecond)
				}
				c, err := config.Load(nil, []string{"HIER_SIZE=3", "HIER_TIMEOUT=1m", "HIER_RANK=" + strconv.Itoa(rank)})
				worlds[rank], errs[rank] = Join(t.Context(), c, &config.Options{Store: rankStore{store, rank}}, err, zap.NewNop())
			})
		}
		ranks.Wait()
		if errors.Join(errs...) != nil {
			t.Fatal(errs)
		}
		for _, world := range worlds {
			ids[world.ID]++
			world.Plane.Close()
		}
	}
	if len(ids) != 2 {
		t.Errorf("two jobs have the IDs %v", ids)
	}
}

func TestAnAddressThatThisHostHasTooIsLeftOut(t *testing.T) {
	own := loopbackIP()
	if got := (rootInfo{IPs: []string{own, "192.0.2.1"}, Port: "1"}).addresses(t.Context(), netip.Addr{}); !slices.Equal(got, []string{"192.0.2.1:1"}) {
		t.Error(got)
	}
	if got := (rootInfo{IPs: []string{own}, Port: "1"}).addresses(t.Context(), netip.Addr{}); len(got) != 1 {
		t.Error(got)
	}
}

func TestOnlyLoopbackKeepsRankZeroPrivate(t *testing.T) {
	for addr, want := range map[string]string{"node0:1": ":1", "10.0.0.1:1": ":1", "LocalHost:1": "LocalHost:1", "[::1]:1": "[::1]:1", "@a:1": "@a:1"} {
		if got := listenAddress(addr); got != want {
			t.Errorf("%s: got %s", addr, got)
		}
	}
}

func TestSimulatedNodesNeedNoExplanation(t *testing.T) {
	on := func(node int, label string) *control.Peer { return &control.Peer{Node: node, Label: label} }
	if why := whyApart([]*control.Peer{on(0, "a"), on(1, "b"), on(0, "a")}); why != nil {
		t.Error(why)
	}
	if whyApart([]*control.Peer{on(0, "a"), on(1, "a")}) == nil {
		t.Error("containers get none")
	}
}

func TestNoAnswerTurnsEncryptionOff(t *testing.T) {
	needSupport(t)
	c, err := config.Load(nil, []string{"HIER_ENCRYPT=on", "HIER_TOKEN=" + t.Name()})
	if err != nil {
		t.Fatal(err)
	}
	p, off := &participant{config: c, options: new(config.Options), log: zap.NewNop()}, config.Given{config.Encrypt: {Text: "off"}}
	world, err := p.settle(t.Context(), &invitation{Settings: off, Seed: rand.Text()}, nil, loopbackIP(), func(_ context.Context, own card) (table, error) {
		return table{Peers: []*control.Peer{own.Peer}, Settings: off}, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	defer world.Plane.Close()
	if world.Config.Encrypt != config.On || world.Current.Encrypt != config.On {
		t.Error("the rank was talked out of it")
	}
}

// The network has carried the store's secret, so whoever saw that must still be kept out of TLS.
func TestAStoresSecretAloneKeysNoTLS(t *testing.T) {
	needSupport(t)
	t.Setenv("HOME", t.TempDir())
	c, err := config.Load(nil, []string{"HIER_ENCRYPT=on"})
	p := &participant{config: c}
	if err = errors.Join(err, p.chooseSecret()); err != nil {
		t.Fatal(err)
	}
	server, err := wire.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	key := p.startupKey("the store's")
	wire.Serve(server, key, func(_ context.Context, conn net.Conn, _ struct{}) { _ = conn.Close() }, func(err error) { t.Error(err) })
	if _, err := wire.Dial(t.Context(), server.Addr().String(), wire.Credential{Key: key.Key}, struct{}{}); !errors.Is(err, wire.ErrRefused) {
		t.Errorf("with that secret alone: %v", err)
	}
	conn, err := wire.Dial(t.Context(), server.Addr().String(), key, struct{}{})
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.Close()
}
