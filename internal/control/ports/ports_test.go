package ports

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// inTimeWait returns a pool of one port, whose last listener has left a connection in TIME_WAIT.
func inTimeWait(t *testing.T) (pool Pool, address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	address = listener.Addr().String()
	client, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	server, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	_ = server.Close()
	return Pool{Range: config.PortRange{First: Of(address), Last: Of(address)}}, address
}

func TestAClosedPortKeepsOtherListenersOut(t *testing.T) {
	pool, address := inTimeWait(t)
	claim, err := pool.Pick(func(port uint16) error {
		fd, _, err := sys.ReservePort(netip.MustParseAddr("127.0.0.1"), port)
		t.Cleanup(fd.Close)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	defer claim.Release()
	if _, err := net.Listen("tcp", address); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("listening gave %v", err)
	}
	if _, err := net.Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dialling gave %v", err)
	}
}

func TestAClaimOutlastsItsListener(t *testing.T) {
	pool, _ := inTimeWait(t)
	for range 2 {
		server, claim, err := pool.Listen("127.0.0.1")
		if err != nil {
			t.Fatal(err)
		}
		server.Close()
		if _, _, err := pool.Listen("127.0.0.1"); !errors.Is(err, ErrNoneFree) {
			t.Errorf("picking a claimed port gave %v", err)
		}
		claim.Release()
	}
}
