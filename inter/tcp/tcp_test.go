package tcp_test

import (
	"testing"

	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
	"github.com/hiercoll/hiercoll/internal/transport"
)

func TestContractWhenEncrypted(t *testing.T) { TestContract(t) }

func TestContractWhenEncryptedLinksChangeKeysOften(t *testing.T) {
	tcp.SetBytesPerKey(t, 70_001)
	TestContract(t)
}

func TestContract(t *testing.T) { checkContract(t, 1) }

func TestContractOverSeveralConnections(t *testing.T) { checkContract(t, 5) }

func TestContractWhenEncryptedOverSeveralConnections(t *testing.T) {
	tcp.SetBytesPerKey(t, 70_001)
	checkContract(t, 3)
}

func checkContract(t *testing.T, connections int) {
	transporttest.Run(t, func(_ testing.TB, ranks []*transporttest.Rank) {
		for _, r := range ranks {
			r.Transport = tcp.New(r.Group, "test")
			transport.Spread(r.Transport, connections)
		}
	})
}
