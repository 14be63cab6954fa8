package tcp

import "testing"

func SetBytesPerKey(t *testing.T, bytes int64) {
	usual := bytesPerKey
	t.Cleanup(func() { bytesPerKey = usual })
	bytesPerKey = bytes
}
