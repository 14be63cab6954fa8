// Package mnist reads the IDX files of MNIST and Fashion-MNIST.
package mnist

import (
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

const maxBytes = 1 << 30

// Read returns the bytes of a gzipped IDX file, and the number of items that they make.
func Read(dir, name string) (data []byte, count int, err error) {
	path := filepath.Join(dir, name)
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, fmt.Errorf("%w; Debian's dataset-fashion-mnist puts the files in /usr/share/datasets/fashion-mnist", err)
	}
	defer file.Close()
	if data, count, err = decode(file); err != nil {
		return nil, 0, fmt.Errorf("%s is not a whole, gzipped IDX file of 1 GiB at most: %w; fetch it again", path, err)
	}
	return data, count, nil
}

func decode(file io.Reader) ([]byte, int, error) {
	r, err := gzip.NewReader(file)
	if err != nil {
		return nil, 0, err
	}
	var header struct {
		Zero       uint16
		Type, Axes uint8
	}
	const unsignedBytes = 8
	if err := binary.Read(r, binary.BigEndian, &header); err != nil || header.Zero != 0 || header.Type != unsignedBytes || header.Axes == 0 {
		return nil, 0, errors.New("its header is wrong")
	}
	shape, size := make([]uint32, header.Axes), int64(1)
	if err := binary.Read(r, binary.BigEndian, shape); err != nil {
		return nil, 0, err
	}
	for _, length := range shape {
		size *= int64(length)
		if size == 0 || size > maxBytes {
			return nil, 0, fmt.Errorf("its shape is %v", shape)
		}
	}
	data := make([]byte, size)
	if _, err = io.ReadFull(r, data); err == nil {
		_, err = io.Copy(io.Discard, io.LimitReader(r, 1)) // gzip checks its sum at the end
	}
	return data, int(shape[0]), err
}
