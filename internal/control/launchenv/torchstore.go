package launchenv

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"

	"github.com/hiercoll/hiercoll/internal/control/wire"
)

// The part of the protocol of PyTorch's TCPStore that is used here. A request is
// an opcode and its arguments in host byte order; a string follows its length.
const (
	storeValidate = 0
	storeSet      = 1
	storeGet      = 3
	storeWait     = 6
	storeMagic    = 0x3C85F7CE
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
			value, err = s.exchange(conn, key, value)
			return err
		})
	}
	if err != nil {
		return "", fmt.Errorf("using torchrun's store at %s: %w; set HIER_ADDR to do without it", s.address, err)
	}
	return value, nil
}

func (s *torchStore) exchange(conn io.ReadWriter, key, value string) (string, error) {
	order := binary.NativeEndian
	appendString := func(b []byte, s string) []byte { return append(order.AppendUint64(b, uint64(len(s))), s...) }

	request := order.AppendUint32([]byte{storeValidate}, storeMagic)
	if s.publishes {
		request = appendString(appendString(append(request, storeSet), key), value)
	}
	request = appendString(order.AppendUint64(append(request, storeWait), 1), key)
	if _, err := conn.Write(request); err != nil {
		return "", err
	}
	var stopWaiting uint8
	if err := binary.Read(conn, order, &stopWaiting); err != nil {
		return "", err
	}
	if _, err := conn.Write(appendString([]byte{storeGet}, key)); err != nil {
		return "", err
	}
	var length uint64
	if err := binary.Read(conn, order, &length); err != nil {
		return "", err
	}
	if stopWaiting != 0 || length > maxShared {
		return "", fmt.Errorf("its answer (%d, %d bytes) is not that of a known PyTorch", stopWaiting, length)
	}
	answer := make([]byte, length)
	_, err := io.ReadFull(conn, answer)
	return string(answer), err
}
