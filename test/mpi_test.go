//go:build system

package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// likeMPI is testdata/collectives.c, call for call.
var likeMPI = inWorld("like-mpi", func(ctx context.Context, c *hier.Comm, _ []string) (err error) {
	rank, ranks, root := c.Rank(), c.Size(), c.Size()-2
	only := func(has bool, length int) int { return map[bool]int{true: length}[has] }
	for _, n := range []int{1, 500, 40000} {
		src, dst := make([]int32, n*ranks), make([]int32, n*ranks)
		for i := range src {
			src[i] = int32((rank*7919+i*31)%2003 - 1000)
		}
		show := func(callErr error, name string, length int) {
			hash := uint32(0)
			for _, x := range dst[:length] {
				hash = hash*16777619 + uint32(x)
			}
			fmt.Printf("%s %d: %d %d\n", name, n, length, hash)
			err = errors.Join(err, callErr)
		}
		for _, op := range []hier.Op{hier.Sum, hier.Min, hier.Max, hier.And, hier.Or, hier.Xor} {
			show(hier.Allreduce(ctx, c, dst[:n], src[:n], op), "Allreduce", n)
			show(hier.Reduce(ctx, c, dst[:n], src[:n], op, root), "Reduce", only(rank == root, n))
			show(hier.ReduceScatter(ctx, c, dst[:n], src, op), "ReduceScatter", n)
			show(hier.Scan(ctx, c, dst[:n], src[:n], op), "Scan", n)
			show(hier.Exscan(ctx, c, dst[:n], src[:n], op), "Exscan", only(rank > 0, n))
		}
		show(hier.Bcast(ctx, c, dst[:copy(dst, src[:n])], root), "Bcast", n)
		show(hier.Allgather(ctx, c, dst, src[:n]), "Allgather", n*ranks)
		show(hier.Gather(ctx, c, dst, src[:n], root), "Gather", only(rank == root, n*ranks))
		show(hier.Scatter(ctx, c, dst[:n], src, root), "Scatter", n)
		show(hier.Alltoall(ctx, c, dst, src), "Alltoall", n*ranks)
		show(hier.SendRecv(ctx, c, dst[:n], (rank+ranks-1)%ranks, src[:n], (rank+1)%ranks, 0), "SendRecv", n)

		var given, got, all []int
		var gives, gets, total int
		for r := range ranks {
			count := func(from, to int) int { return (from*2 + to) % 3 * n / 2 }
			given, got, all = append(given, count(rank, r)), append(got, count(r, rank)), append(all, count(r, root))
			gives, gets, total = gives+given[r], gets+got[r], total+all[r]
		}
		show(hier.AlltoallV(ctx, c, dst[:gets], got, src[:gives], given), "AlltoallV", gets)
		show(hier.AllgatherV(ctx, c, dst[:total], src[:all[rank]], all), "AllgatherV", total)
		show(hier.GatherV(ctx, c, dst[:total], src[:all[rank]], all, root), "GatherV", only(rank == root, total))
		show(hier.ScatterV(ctx, c, dst[:all[rank]], src[:total], all, root), "ScatterV", all[rank])

		pairs := raw.As[[2]int32](raw.Bytes(dst))[:n]
		for i := range pairs {
			pairs[i] = [2]int32{src[i] % 3, int32(rank)}
		}
		show(hier.AllreduceFunc(ctx, c, pairs, pairs, func(a, b [2]int32) [2]int32 {
			if b[0] < a[0] {
				return b
			}
			return a
		}), "AllreduceFunc", 2*n)
	}
	return errors.Join(err, c.Close())
})

func TestEveryCollectiveAgreesWithOpenMPI(t *testing.T) {
	mpi, dir := testkit.NeedConda(t, "openmpi"), t.TempDir()
	program, lib := filepath.Join(dir, "collectives"), filepath.Join(mpi, "lib")
	testkit.MustRun(t, nil, testkit.NeedProgram(t, "gcc", "gcc"), "-o", program, "testdata/collectives.c", "-I", filepath.Join(mpi, "include"),
		"-L", lib, "-lmpi", "-Wl,-rpath,"+lib, "-Wl,--allow-shlib-undefined")
	testkit.MustRun(t, nil, filepath.Join(mpi, "bin", "mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "6",
		"--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "mpi_yield_when_idle", "1", program, dir)
	for _, layout := range []string{"6", "3,1,2:cyclic"} {
		for rank, p := range testkit.StartRanks(t, layout, nil, likeMPI...) {
			want, err := os.ReadFile(filepath.Join(dir, strconv.Itoa(rank)))
			if p.Wait() != 0 || err != nil || p.Output() != string(want) || strings.Count(p.Output(), "\n") != 3*41 {
				t.Errorf("rank %d of %s: %v; got\n%s\nwant\n%s", rank, layout, err, p.Output(), want)
			}
		}
	}
}
