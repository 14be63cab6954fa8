// Clusters images with k-means, and holds them once on each node: hiercoll run -n 8 ./examples/kmeans
//
// Rank 0 reads Fashion-MNIST from the folder that --data names, or else makes up images.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"runtime/debug"
	"strconv"

	"github.com/hiercoll/hiercoll/examples/internal/mnist"
	"github.com/hiercoll/hiercoll/hier"
)

const (
	pixels      = 28 * 28
	maxClusters = 1000
)

var (
	dir      = flag.String("data", "", "the folder of Fashion-MNIST, such as /usr/share/datasets/fashion-mnist")
	clusters = flag.Int("k", 10, "the number of clusters")
	steps    = flag.Int("steps", 10, "the number of steps")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatalf("%q is not a flag: see -h", flag.Arg(0))
	}
	ctx := context.Background()
	c, err := hier.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if err := run(ctx, c); err != nil {
		c.Abort(err)
		log.Fatal(err)
	}
	c.Close()
}

func run(ctx context.Context, c *hier.Comm) (err error) {
	var read []byte
	if c.Rank() == 0 {
		if read, err = load(); err != nil {
			return err
		}
	}
	images, err := hier.ShareFrom(ctx, c, read, 0)
	if err != nil {
		return err
	}
	debug.FreeOSMemory() // rank 0's private copy
	count := len(images) / pixels
	if most := min(count, maxClusters); *clusters < 1 || *clusters > most || *steps < 1 {
		return fmt.Errorf("use -k from 1 to %d, and -steps from 1", most)
	}
	centres := make([]float64, *clusters*pixels)
	for i := range centres {
		centres[i] = float64(images[i])
	}
	for step := range *steps {
		// Any rank can read any image, so the shares may change at no cost. Here they rotate.
		share := (c.Rank() + step) % c.Size()
		spread, err := improve(ctx, c, centres, images[count*share/c.Size()*pixels:count*(share+1)/c.Size()*pixels])
		if err != nil {
			return err
		}
		if c.Rank() == 0 {
			fmt.Printf("step %d: mean squared distance %.1f\n", step+1, spread/float64(count))
		}
	}
	return errors.Join(report(ctx, c, centres, len(images)), hier.Free(images))
}

func load() ([]byte, error) {
	if *dir != "" {
		images, count, err := mnist.Read(*dir, "train-images-idx3-ubyte.gz")
		if err == nil && len(images) != count*pixels {
			err = fmt.Errorf("the images in %s are not of 28 x 28 pixels", *dir)
		}
		return images, err
	}
	random, images := rand.New(rand.NewPCG(1, 1)), make([]byte, 10_000*pixels)
	for at := 0; at < len(images); at += pixels {
		stripe := 2 + random.IntN(10)
		for i := range pixels {
			images[at+i] = byte(i/stripe%2*100 + random.IntN(150))
		}
	}
	return images, nil
}

// improve moves each centre to the mean of the images nearest to it, and returns their squared distances before.
func improve(ctx context.Context, c *hier.Comm, centres []float64, images []byte) (spread float64, err error) {
	totals := make([]int64, len(centres)+*clusters)
	sums, members := totals[:len(centres)], totals[len(centres):]
	for ; len(images) > 0; images = images[pixels:] {
		nearest, least := 0, math.Inf(1)
		for k := range *clusters {
			distance := 0.0
			for i, centre := range centres[k*pixels:][:pixels] {
				difference := float64(images[i]) - centre
				distance += difference * difference
			}
			if distance < least {
				nearest, least = k, distance
			}
		}
		for i, pixel := range images[:pixels] {
			sums[nearest*pixels+i] += int64(pixel)
		}
		members[nearest]++
		spread += least
	}
	if err := hier.Allreduce(ctx, c, totals, totals, hier.Sum); err != nil {
		return 0, err
	}
	for i, sum := range sums {
		if count := members[i/pixels]; count > 0 {
			centres[i] = float64(sum) / float64(count)
		}
	}
	return hier.AllreduceValue(ctx, c, spread, hier.Sum)
}

// report adds up the ranks' proportional set sizes, in which a page that n processes map counts as 1/n.
func report(ctx context.Context, c *hier.Comm, centres []float64, dataBytes int) error {
	if err := hier.Barrier(ctx, c); err != nil {
		return err
	}
	maps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		return err
	}
	kib := make([]float64, 2) // in all, and of the shared images
	for _, area := range regexp.MustCompile(`(?m)^[0-9a-f]+-.*?(hiercoll-share.*)?\n(?:.*\n)*?Pss: +(\d+)`).FindAllStringSubmatch(string(maps), -1) {
		size, _ := strconv.ParseFloat(area[2], 64) // they are digits
		kib[0] += size
		if area[1] != "" {
			kib[1] += size
		}
	}
	if err := hier.Allreduce(ctx, c, kib, kib, hier.Sum); err != nil || c.Rank() != 0 {
		return err
	}
	for k := range *clusters {
		squares := 0.0
		for _, value := range centres[k*pixels:][:pixels] {
			squares += value * value
		}
		fmt.Printf("centre %d: length %.9f\n", k, math.Sqrt(squares))
	}
	fmt.Printf("images: %.1f MiB; PSS of %d rank(s): %.1f MiB, of which shared images %.1f MiB\n", float64(dataBytes)/(1<<20), c.Size(), kib[0]/1024, kib[1]/1024)
	return nil
}
