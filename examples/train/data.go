package main

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/hiercoll/hiercoll/examples/internal/mnist"
)

type sample struct {
	pixels []byte
	label  int
}

// load reads Fashion-MNIST from a folder, or else makes data up.
func load(dir string) (training, testing []sample, err error) {
	if dir == "" {
		all := generate(22_000)
		return all[:20_000], all[20_000:], nil
	}
	training, err = read(dir, "train")
	if err == nil {
		testing, err = read(dir, "t10k")
	}
	if err == nil && len(training[0].pixels) != len(testing[0].pixels) {
		err = errors.New("the training and test images differ in size")
	}
	return training, testing, err
}

func read(dir, set string) ([]sample, error) {
	pixels, count, err := mnist.Read(dir, set+"-images-idx3-ubyte.gz")
	if err != nil {
		return nil, err
	}
	labels, _, err := mnist.Read(dir, set+"-labels-idx1-ubyte.gz")
	if err != nil {
		return nil, err
	}
	if len(labels) != count {
		return nil, fmt.Errorf("%s has %d %s images but %d labels", dir, count, set, len(labels))
	}
	samples, size := make([]sample, count), len(pixels)/count
	for i, label := range labels {
		samples[i] = sample{pixels[i*size:][:size], int(label)}
		if label >= classes {
			return nil, fmt.Errorf("%s has the label %d: they must be below %d", dir, label, classes)
		}
	}
	return samples, nil
}

// generate makes noisy copies of ten random pictures.
func generate(count int) []sample {
	const size, contrast, noise = 64, 96, 48
	random := rand.New(rand.NewPCG(3, 4))
	var pictures [classes][size]float64
	for class := range pictures {
		for i := range size {
			pictures[class][i] = contrast * random.Float64()
		}
	}
	samples := make([]sample, count)
	for n := range samples {
		samples[n] = sample{make([]byte, size), random.IntN(classes)}
		for i, brightness := range pictures[samples[n].label] {
			samples[n].pixels[i] = byte(min(255, max(0, brightness+noise*random.NormFloat64())))
		}
	}
	return samples
}
