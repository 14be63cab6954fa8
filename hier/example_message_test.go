package hier_test

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/hier"
)

func ExampleSend() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		const tag = 7
		if c.Rank() == 1 {
			return nil, hier.Send(ctx, c, []float64{1.5, 2.5}, 0, tag)
		}
		got := make([]float64, 2)
		return got, hier.Recv(ctx, c, got, 1, tag)
	})
	// Output: [1.5 2.5]
}

func ExampleRecvNew() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		if c.Rank() > 0 {
			return nil, hier.Send(ctx, c, make([]int, 10*c.Rank()), 0, 0)
		}
		lengths := map[int]int{}
		for range c.Size() - 1 {
			data, source, err := hier.RecvNew[int](ctx, c, hier.AnySource, 0)
			if err != nil {
				return nil, err
			}
			lengths[source] = len(data)
		}
		return lengths, nil
	})
	// Output: map[1:10 2:20]
}

func ExampleRecvUpTo() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		if c.Rank() == 1 {
			return nil, hier.Send(ctx, c, []byte("ready"), 0, 0)
		}
		buf := make([]byte, 100)
		status, err := hier.RecvUpTo(ctx, c, buf, hier.AnySource, 0)
		return fmt.Sprintf("rank %d is %s", status.Source, buf[:status.Count]), err
	})
	// Output: rank 1 is ready
}

func ExampleSendRecv() {
	onRanks("2x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		left, right := (c.Rank()+c.Size()-1)%c.Size(), (c.Rank()+1)%c.Size()
		got := make([]int, 1)
		return got, hier.SendRecv(ctx, c, got, left, []int{c.Rank()}, right, 0)
	})
	// Output: [3]
}

func ExampleStartRecv() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		other, halo := 1-c.Rank(), make([]int, 1)
		receiving := hier.StartRecv(ctx, c, halo, other, 0)
		sending := hier.StartSend(ctx, c, []int{10 + c.Rank()}, other, 0)
		// Work that needs no halo goes here.
		return halo, errors.Join(receiving.Wait(), sending.Wait())
	})
	// Output: [11]
}

func ExampleMulticast() {
	onRanks("3x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		news, targets := make([]int, 1), []int{0, 1, 4}
		switch {
		case c.Rank() == 5:
			return nil, hier.Multicast(ctx, c, []int{42}, targets, 0)
		case slices.Contains(targets, c.Rank()):
			return news, hier.Recv(ctx, c, news, 5, 0)
		}
		return nil, nil
	})
	// Output: [42]
}

func ExampleGather() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		all := make([]int, c.Size())
		return all, hier.Gather(ctx, c, all, []int{10 * c.Rank()}, 0)
	})
	// Output: [0 10 20]
}

func ExampleScatter() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		own := make([]int, 2)
		return own, hier.Scatter(ctx, c, own, []int{1, 2, 3, 4, 5, 6}, 2)
	})
	// Output: [1 2]
}

func ExampleAlltoall() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		row := []int{10 * c.Rank(), 10*c.Rank() + 1, 10*c.Rank() + 2}
		return row, hier.Alltoall(ctx, c, row, row)
	})
	// Output: [0 10 20]
}

func ExampleGatherV() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		own, all := slices.Repeat([]int{c.Rank()}, c.Rank()+1), make([]int, 6)
		return all, hier.GatherV(ctx, c, all, own, []int{1, 2, 3}, 0)
	})
	// Output: [0 1 1 2 2 2]
}

func ExampleScatterV() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		counts := []int{3, 1}
		own := make([]int, counts[c.Rank()])
		return own, hier.ScatterV(ctx, c, own, []int{1, 2, 3, 4}, counts, 1)
	})
	// Output: [1 2 3]
}

func ExampleAllgatherV() {
	onRanks("3", func(ctx context.Context, c *hier.Comm) (any, error) {
		own, all := slices.Repeat([]int{c.Rank()}, c.Rank()), make([]int, 3)
		return all, hier.AllgatherV(ctx, c, all, own, []int{0, 1, 2})
	})
	// Output: [1 2 2]
}

// Ranks that don't know what they will get swap their counts first.
func ExampleAlltoallV() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		src, srcCounts, dstCounts := slices.Repeat([]int{c.Rank()}, 3), []int{c.Rank() + 1, 2 - c.Rank()}, make([]int, 2)
		if err := hier.Alltoall(ctx, c, dstCounts, srcCounts); err != nil {
			return nil, err
		}
		dst := make([]int, dstCounts[0]+dstCounts[1])
		return dst, hier.AlltoallV(ctx, c, dst, dstCounts, src, srcCounts)
	})
	// Output: [0 1 1]
}

func ExampleScan() {
	onRanks("4", func(ctx context.Context, c *hier.Comm) (any, error) {
		end, ends := []int{10}, make([]int, c.Size())
		return ends, errors.Join(hier.Scan(ctx, c, end, end, hier.Sum), hier.Gather(ctx, c, ends, end, 0))
	})
	// Output: [10 20 30 40]
}

func ExampleExscan() {
	onRanks("4", func(ctx context.Context, c *hier.Comm) (any, error) {
		offset, offsets := []int{10}, make([]int, c.Size())
		return offsets, errors.Join(hier.Exscan(ctx, c, offset, offset, hier.Sum), hier.Gather(ctx, c, offsets, offset, 0))
	})
	// Output: [0 10 20 30]
}

func ExampleAllreduceValue() {
	onRanks("2x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		return hier.AllreduceValue(ctx, c, float64(c.Rank()), hier.Avg)
	})
	// Output: 1.5
}

// The minimum, with its index.
func ExampleAllreduceFunc() {
	type found struct {
		Value float64
		Index int
	}
	onRanks("2x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		least := []found{{[]float64{3, 0.5, 2, 0.5}[c.Rank()], c.Rank()}}
		return least, hier.AllreduceFunc(ctx, c, least, least, func(a, b found) found {
			if b.Value < a.Value {
				return b
			}
			return a
		})
	})
	// Output: [{0.5 1}]
}

func ExampleShare() {
	onRanks("2x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		squares, err := hier.Share(ctx, c, 4, func(data []int) error {
			for i := range data {
				data[i] = i * i
			}
			return nil
		})
		return slices.Clone(squares), errors.Join(err, hier.Free(squares))
	})
	// Output: [0 1 4 9]
}

func ExampleShareFrom() {
	onRanks("2x2", func(ctx context.Context, c *hier.Comm) (any, error) {
		var read []float32
		if c.Rank() == 3 {
			read = []float32{1, 2, 3}
		}
		table, err := hier.ShareFrom(ctx, c, read, 3)
		return slices.Clone(table), errors.Join(err, hier.Free(table))
	})
	// Output: [1 2 3]
}

func ExampleReduceScatterV() {
	onRanks("2", func(ctx context.Context, c *hier.Comm) (any, error) {
		counts := []int{2, 1}
		own := make([]int, counts[c.Rank()])
		return own, hier.ReduceScatterV(ctx, c, own, []int{1, 2, 3}, counts, hier.Sum)
	})
	// Output: [2 4]
}

func ExampleAsNumbers() {
	type bin struct{ Gradient, Hessian float64 }
	onRanks("4", func(ctx context.Context, c *hier.Comm) (any, error) {
		histogram := []bin{{1, 0.5}, {float64(c.Rank()), 2}}
		fields, err := hier.AsNumbers[float64](histogram)
		if err != nil {
			return nil, err
		}
		return histogram, hier.Allreduce(ctx, c, fields, fields, hier.Sum)
	})
	// Output: [{4 2} {6 8}]
}
