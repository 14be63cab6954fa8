package launchenv

import (
	"context"
	"fmt"
	"net"

	"github.com/hiercoll/hiercoll/internal/control/torchstore"
	"github.com/hiercoll/hiercoll/internal/control/wire"
)

// A torchStore is a client of the TCPStore of torchrun's agent. The store outlives
// restarts and Close, so Share may return a stale value until rank 0 overwrites it.
type torchStore struct {
	address, job string
	publishes    bool
}

func (s *torchStore) Shared() string { return "" }

func (s *torchStore) Share(ctx context.Context, value string) (string, error) {
	key := "/hiercoll/" + s.job
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.address)
	if err == nil {
		defer conn.Close()
		err = wire.Within(ctx, conn, func() (err error) {
			value, err = torchstore.Share(conn, key, value, s.publishes, maxShared)
			return err
		})
	}
	if err != nil {
		return "", fmt.Errorf("using torchrun's store at %s: %w; set HIER_ADDR to do without it", s.address, err)
	}
	return value, nil
}
