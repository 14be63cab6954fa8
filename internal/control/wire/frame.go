// Package wire opens authenticated connections between ranks, and frames the
// control messages on them. The data of collectives is not framed: both ends
// know its length.
package wire

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

// Limits on the size of a frame. No frame is read before its sender has proved the key.
const (
	MaxFrame = 128 << 10
	// MaxTable is large enough for the table of all ranks of the largest job.
	MaxTable = 16 << 20
)

// Encode returns message as a frame: its length in four bytes, and its JSON.
func Encode(message any) ([]byte, error) {
	body, err := json.Marshal(message)
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...), err
}

// Write sends one frame.
func Write(w io.Writer, message any) error {
	frame, err := Encode(message)
	if err == nil {
		_, err = w.Write(frame)
	}
	return err
}

// Read receives one frame of at most limit bytes, and nothing beyond it.
func Read(r io.Reader, limit int, message any) error {
	var length uint32
	if err := binary.Read(r, binary.LittleEndian, &length); err != nil {
		return err
	}
	if int64(length) > int64(limit) {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", length, limit)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, message)
}
