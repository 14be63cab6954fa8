package wire

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
	"sync"
)

// The header of a TLS record:
//
//	0     type
//	1, 2  version, which is always 0x0303
//	3, 4  length of the body
//
// TLS checks a header only after the whole body has arrived, so a length that was increased in transit would stall the link.
// After the handshake, the sender therefore XORs a keyed check of the length into the version, and the receiver XORs it out again.
const headerBytes = 5

var errLength = errors.New("a record has a false length")

// A lengthCheck serves one direction of a session.
type lengthCheck struct {
	cipher  cipher.Block // nil during the handshake
	records uint64
	block   [aes.BlockSize]byte
}

// toggle mixes the check into the next header, or takes it out.
func (c *lengthCheck) toggle(header []byte) {
	if c.cipher == nil {
		return
	}
	binary.LittleEndian.PutUint64(c.block[:], c.records)
	binary.LittleEndian.PutUint64(c.block[8:], uint64(bodyBytes(header)))
	c.cipher.Encrypt(c.block[:], c.block[:])
	c.records++
	header[1] ^= c.block[0]
	header[2] ^= c.block[1]
}

func bodyBytes(header []byte) int { return int(binary.BigEndian.Uint16(header[3:])) }

// A carrier is the connection under a tls.Conn. A tls.Conn cannot recover from a short write, so for writers that
// must not block, the carrier buffers the records and the writer sends them itself: see Session.Seal.
type carrier struct {
	*net.TCPConn

	read       func([]byte) (int, error)
	readCheck  lengthCheck
	header     [headerBytes]byte
	headerRead int
	left       int // the bytes of the present record that TLS has not taken

	mu         sync.Mutex
	writeCheck lengthCheck
	keeps      bool
	records    []byte
}

// checkLengths turns the length checks on. Call it once the TLS handshake is done.
func (c *carrier) checkLengths(state *tls.ConnectionState, isServer bool) error {
	keys, err := state.ExportKeyingMaterial("EXPERIMENTAL hiercoll lengths", nil, 32)
	if err != nil {
		return err
	}
	own, theirs := keys[:16], keys[16:]
	if isServer {
		own, theirs = theirs, own
	}
	c.writeCheck.cipher, _ = aes.NewCipher(own) // the length of the key is valid
	c.readCheck.cipher, _ = aes.NewCipher(theirs)
	return nil
}

// Read never reads past the end of a record.
func (c *carrier) Read(b []byte) (n int, err error) {
	if c.left == 0 {
		if err := c.readHeader(); err != nil {
			return 0, err
		}
	}
	if ofHeader := c.left - bodyBytes(c.header[:]); ofHeader > 0 {
		n = copy(b, c.header[headerBytes-ofHeader:])
	} else {
		n, err = c.read(b[:min(len(b), c.left)])
	}
	c.left -= n
	return n, err
}

func (c *carrier) readHeader() error {
	for c.headerRead < headerBytes {
		n, err := c.read(c.header[c.headerRead:])
		if c.headerRead += n; err != nil {
			return err
		}
	}
	c.readCheck.toggle(c.header[:])
	if c.readCheck.cipher != nil && binary.BigEndian.Uint16(c.header[1:]) != tls.VersionTLS12 {
		return errLength
	}
	c.headerRead, c.left = 0, headerBytes+bodyBytes(c.header[:])
	return nil
}

// Write takes whole records.
func (c *carrier) Write(b []byte) (int, error) {
	c.mu.Lock()
	keeps := c.keeps
	if !keeps {
		c.records = c.records[:0]
	}
	c.records = append(c.records, b...)
	added := c.records[len(c.records)-len(b):]
	for rest := added; len(rest) > 0; rest = rest[headerBytes+bodyBytes(rest):] {
		c.writeCheck.toggle(rest)
	}
	c.mu.Unlock()
	if keeps {
		return len(b), nil
	}
	return c.TCPConn.Write(added)
}
