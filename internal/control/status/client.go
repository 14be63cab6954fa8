package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
)

const (
	// Every stagger, twice as many ranks are tried, until one greets. After greetTime, the ranks that have not greeted count as stopped.
	stagger   = 100 * time.Millisecond
	greetTime = 1500 * time.Millisecond
)

// A localRank is a rank that listens on this host.
type localRank struct {
	address string
	id, pid int
}

// Ask finds this user's jobs that have a rank on this host, and returns the status of each.
func Ask(ctx context.Context) ([]*Job, error) {
	sockets, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, fmt.Errorf("cannot list this host's sockets: %w", err)
	}
	byJob, seen := map[string][]localRank{}, map[string]bool{}
	for _, match := range regexp.MustCompile(`(?m) (`+socketPrefix()+`(\w+)-(\d+)-(\d+))$`).FindAllStringSubmatch(string(sockets), -1) {
		if !seen[match[1]] { // accepted connections are listed under their listener's name too
			id, _ := strconv.Atoi(match[3]) // it is only shown
			pid, _ := strconv.Atoi(match[4])
			seen[match[1]], byJob[match[2]] = true, append(byJob[match[2]], localRank{match[1], id, pid})
		}
	}
	jobs := make([]*Job, len(byJob))
	var asking sync.WaitGroup
	for i, id := range slices.Sorted(maps.Keys(byJob)) {
		asking.Go(func() { jobs[i] = askJob(ctx, id, byJob[id]) })
	}
	asking.Wait()
	jobs = slices.DeleteFunc(jobs, func(job *Job) bool { return job == nil })
	slices.SortStableFunc(jobs, func(a, b *Job) int { return cmp.Or(cmp.Compare(a.Program, b.Program), cmp.Compare(a.Group, b.Group)) })
	followGroups(jobs)
	return jobs, ctx.Err()
}

// askJob returns nil if the job has ended, or is not this user's after all.
func askJob(ctx context.Context, id string, ranks []localRank) *Job {
	slices.SortFunc(ranks, func(a, b localRank) int { return a.id - b.id })
	conn, states := firstToGreet(ctx, ranks)
	if conn != nil {
		defer conn.Close()
		limited, cancel := context.WithTimeout(ctx, askerTime)
		defer cancel()
		var job Job
		err := wire.Within(limited, conn, func() error { return wire.Read(conn, wire.MaxTable, &job) })
		if err == nil {
			return &job
		} else if wire.HungUp(err) && limited.Err() == nil {
			return nil
		}
		states = slices.Repeat([]State{Unknown}, len(ranks))
	}
	job := &Job{ID: id}
	host, _ := os.Hostname() // it is only shown
	for i, r := range ranks {
		if states[i] != Ended {
			job.Ranks = append(job.Ranks, Rank{Rank: r.id, ID: r.id, Host: host, PID: r.pid, State: states[i]})
		}
	}
	if job.Ranks == nil {
		return nil
	}
	if Diagnose(job); job.Cause == None {
		job.Summary = "The job's ranks here are too busy to answer."
	}
	job.Summary += " No rank here can ask the others: try again, or on another of the job's hosts."
	return job
}

// firstToGreet returns a connection to a rank that runs, or else why each has not answered.
func firstToGreet(ctx context.Context, ranks []localRank) (winner net.Conn, states []State) {
	ctx, cancel := context.WithTimeout(ctx, greetTime)
	defer cancel()
	conns, errs := make([]net.Conn, len(ranks)), make([]error, len(ranks))
	var trying sync.WaitGroup
	for i, r := range ranks {
		trying.Go(func() {
			if errs[i] = wire.Sleep(ctx, time.Duration(bits.Len(uint(i)))*stagger); errs[i] == nil {
				conns[i], errs[i] = greet(ctx, r.address)
			}
			for wire.HungUp(errs[i]) && wire.Sleep(ctx, stagger) == nil { // the rank already has maxAskers clients
				conns[i], errs[i] = greet(ctx, r.address)
			}
			if errs[i] == nil {
				cancel()
			}
		})
	}
	trying.Wait()
	states = slices.Repeat([]State{Ended}, len(ranks))
	for i, conn := range conns {
		switch {
		case conn != nil && winner != nil:
			_ = conn.Close()
		case conn != nil:
			winner = conn
		case wire.HungUp(errs[i]):
			states[i] = Unknown
		case errors.Is(errs[i], context.DeadlineExceeded) || errors.Is(errs[i], syscall.EAGAIN): // earlier askers may have filled its queue
			states[i] = Stopped
		}
	}
	return winner, states
}

func greet(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", address)
	if err != nil {
		return nil, err
	}
	if err = sys.CheckPeerUser(conn.(*net.UnixConn)); err == nil {
		err = wire.Within(ctx, conn, func() error {
			_, err := conn.Read(make([]byte, 1))
			return err
		})
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
