package tcp_test

import (
	"testing"

	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/internal/testing/transporttest"
)

func TestContractWhenEncrypted(t *testing.T) { TestContract(t) }

func TestContractWhenEncryptedLinksChangeKeysOften(t *testing.T) {
	tcp.SetBytesPerKey(t, 70_001)
	TestContract(t)
}

func TestContract(t *testing.T) {
	transporttest.Run(t, func(_ testing.TB, ranks []*transporttest.Rank) {
		for _, r := range ranks {
			r.Transport = tcp.New(r.Group, "test")
		}
	})
}
