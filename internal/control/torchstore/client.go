package torchstore

import (
	"encoding/binary"
	"fmt"
	"io"
)

// Share sets a key, if it publishes, and returns the key's value once it has one. A value may have up to limit bytes.
func Share(conn io.ReadWriter, key, value string, publishes bool, limit uint64) (string, error) {
	request := order.AppendUint32([]byte{validate}, magic)
	if publishes {
		request = appendString(appendString(append(request, set), key), value)
	}
	if _, err := conn.Write(appendString(appendNumber(append(request, wait), 1), key)); err != nil {
		return "", err
	}
	var outcome uint8
	if err := binary.Read(conn, order, &outcome); err != nil {
		return "", err
	}
	if _, err := conn.Write(appendString([]byte{get}, key)); err != nil {
		return "", err
	}
	var length uint64
	if err := binary.Read(conn, order, &length); err != nil {
		return "", err
	}
	if outcome != stopWaiting || length > limit {
		return "", fmt.Errorf("its answer (%d, %d bytes) is not that of a known PyTorch", outcome, length)
	}
	answer := make([]byte, length)
	_, err := io.ReadFull(conn, answer)
	return string(answer), err
}
