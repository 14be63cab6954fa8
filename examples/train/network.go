package main

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
)

const classes = 10

// A network has one hidden layer. Its weights have a row for each input.
type network [][]float32

// The parameters, in the order of the forward pass.
const (
	hiddenWeights = iota
	hiddenBias
	outputWeights
	outputBias
)

func zeros(inputs, hidden int) network {
	return network{make([]float32, inputs*hidden), make([]float32, hidden), make([]float32, hidden*classes), make([]float32, classes)}
}

func newNetwork(inputs, hidden int) network {
	n, random := zeros(inputs, hidden), rand.New(rand.NewPCG(1, 2))
	for _, layer := range []struct{ param, fanIn int }{{hiddenWeights, inputs}, {outputWeights, hidden}} {
		for i := range n[layer.param] {
			n[layer.param][i] = float32(random.NormFloat64() / math.Sqrt(float64(layer.fanIn)))
		}
	}
	return n
}

// A pass is what the forward pass leaves for the backward one, for each sample.
type pass struct {
	inputs, hidden [][]float32
	errors         [][]float32 // the loss's gradient at the outputs
	loss           float64
	right          int
}

func (n network) forward(batch []sample) (p pass) {
	for _, s := range batch {
		input := make([]float32, len(s.pixels))
		for i, pixel := range s.pixels {
			input[i] = float32(pixel) / 255
		}
		hidden := affine(input, n[hiddenWeights], n[hiddenBias])
		for i := range hidden {
			hidden[i] = max(0, hidden[i])
		}
		output := softmax(affine(hidden, n[outputWeights], n[outputBias]))
		p.loss -= math.Log(float64(output[s.label]))
		if output[s.label] == slices.Max(output) {
			p.right++
		}
		output[s.label]--
		p.inputs, p.hidden, p.errors = append(p.inputs, input), append(p.hidden, hidden), append(p.errors, output)
	}
	return p
}

// backward adds the samples' gradients to grad, last layer first, and calls ready with each finished parameter.
func (n network) backward(p pass, grad func(param int) []float32, ready func(param int) error) error {
	for i, hidden := range p.hidden {
		addGradient(grad(outputWeights), grad(outputBias), hidden, p.errors[i])
	}
	if err := errors.Join(ready(outputBias), ready(outputWeights)); err != nil {
		return err
	}
	for i, hidden := range p.hidden {
		hiddenError := make([]float32, len(hidden))
		for unit, activity := range hidden {
			for class := 0; activity > 0 && class < classes; class++ {
				hiddenError[unit] += n[outputWeights][unit*classes+class] * p.errors[i][class]
			}
		}
		addGradient(grad(hiddenWeights), grad(hiddenBias), p.inputs[i], hiddenError)
	}
	return errors.Join(ready(hiddenBias), ready(hiddenWeights))
}

func affine(input, weights, bias []float32) []float32 {
	output := slices.Clone(bias)
	for i, x := range input {
		addScaled(output, x, weights[i*len(bias):])
	}
	return output
}

func addGradient(weights, bias, input, outputError []float32) {
	addScaled(bias, 1, outputError)
	for i, x := range input {
		addScaled(weights[i*len(bias):][:len(bias)], x, outputError)
	}
}

func addScaled(sum []float32, scale float32, values []float32) {
	if scale != 0 {
		for i, value := range values[:len(sum)] {
			sum[i] += scale * value
		}
	}
}

func softmax(scores []float32) []float32 {
	highest, total := slices.Max(scores), float32(0)
	for i, score := range scores {
		scores[i] = float32(math.Exp(float64(score - highest)))
		total += scores[i]
	}
	for i := range scores {
		scores[i] /= total
	}
	return scores
}
