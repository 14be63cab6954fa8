package transporttest

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// Run checks the contract of inter.Transport.
func Run(t *testing.T, factory Factory) {
	for _, test := range []struct {
		name  string
		ranks int
		run   func(*testing.T, []*Rank)
	}{
		{"every length in any memory", 2, everyLength},
		{"a ring in both directions", 3, ring},
		{"links are independent", 4, independentLinks},
		{"a slow receiver", 2, slowReceiver},
		{"a waiting rank sleeps", 2, sleeps},
		{"finished sends outlive Close", 2, outlivesClose},
		{"a closed peer fails a send", 2, sendToClosed},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, Start(t, test.ranks, factory)) })
	}
	t.Run("signature exchanges of different lengths", func(t *testing.T) { mismatch(t, factory) })
}

// noise is what messages are cut from.
var noise = func() []byte {
	b := make([]byte, MemoryBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it cannot fail
	return b
}()

// Message returns the content of the n-th message of a test, of up to half of MemoryBytes.
func Message(n, length int) []byte { return noise[n*4099%(MemoryBytes/2):][:length] }

// buffer returns one of two odd-aligned buffers, which lies in the rank's Memory or in Go's.
func (r *Rank) buffer(which, length int, mapped bool) []byte {
	if mapped {
		return r.Memory[which*MemoryBytes/2+1:][:length]
	}
	return make([]byte, length)
}

// exchangeAndCheck sends message out and expects message in, and that nothing behind it is written.
func (r *Rank) exchangeAndCheck(to, out, from, in, length int, mappedOut, mappedIn bool) error {
	data, into := r.buffer(0, length, mappedOut), r.buffer(1, length+1, mappedIn)
	copy(data, Message(out, length))
	into[length] = 0xA5
	if err := r.Exchange(to, data, from, into[:length]); err != nil {
		return err
	}
	if !bytes.Equal(into[:length], Message(in, length)) || into[length] != 0xA5 {
		return fmt.Errorf("message %d, of %d bytes from rank %d, is wrong", in, length, from)
	}
	return nil
}

func (r *Rank) expect(from, n, length int) error {
	into := r.buffer(1, length, n%2 == 0)
	if err := r.Recv(from, into); err != nil {
		return err
	}
	if !bytes.Equal(into, Message(n, length)) {
		return fmt.Errorf("message %d, of %d bytes from rank %d, is wrong", n, length, from)
	}
	return nil
}

func everyLength(t *testing.T, ranks []*Rank) {
	lengths := []int{1<<20 + 3}
	for power := 2; power <= 256<<10; power *= 2 {
		lengths = append(lengths, power-1, power, power+1)
	}
	Each(t, ranks, func(r *Rank) error {
		peer, n := 1-r.Index, 0
		for _, length := range lengths {
			for places := range 4 {
				if err := r.exchangeAndCheck(peer, n+r.Index, peer, n+peer, length, places&1 != 0, places&2 != 0); err != nil {
					return err
				}
				n += 2
			}
		}
		return nil
	})
}

func ring(t *testing.T, ranks []*Rank) {
	Each(t, ranks, func(r *Rank) error {
		agreed, own := rand.New(rand.NewPCG(1, 1)), rand.New(rand.NewPCG(2, uint64(r.Index)))
		for n := 0; n < 200*r.Size; n += r.Size {
			length, turn := 1+agreed.IntN(1<<agreed.IntN(18)), 1+agreed.IntN(r.Size-1)
			to, from := (r.Index+turn)%r.Size, (r.Index+r.Size-turn)%r.Size
			if err := r.exchangeAndCheck(to, n+r.Index, from, n+from, length, own.IntN(2) == 0, own.IntN(2) == 0); err != nil {
				return err
			}
		}
		return nil
	})
}

// Rank 0 reads its links in turn, while all the others are sending.
func independentLinks(t *testing.T, ranks []*Rank) {
	Each(t, ranks, func(r *Rank) (err error) {
		for _, length := range []int{10, 300 << 10, 5000} {
			if r.Index > 0 {
				err = errors.Join(err, r.Send(0, Message(r.Index, length)))
			}
			for from := r.Size - 1; r.Index == 0 && from > 0; from-- {
				err = errors.Join(err, r.expect(from, from, length))
			}
		}
		return err
	})
}

// The sender reuses its buffer as soon as it may, and runs as far ahead as it is let.
func slowReceiver(t *testing.T, ranks []*Rank) {
	Each(t, ranks, func(r *Rank) (err error) {
		for n := 0; n < 300 && err == nil; n++ {
			length := 1 + n*n%9000
			if n%70 == 69 {
				length = 600 << 10
			}
			if r.Index == 0 {
				data := r.buffer(0, length, true)
				copy(data, Message(n, length))
				err = r.Send(1, data)
				continue
			}
			if n%50 == 1 || length > 9000 {
				time.Sleep(10 * time.Millisecond)
			}
			err = r.expect(0, n, length)
		}
		return err
	})
}

func sleeps(t *testing.T, ranks []*Rank) {
	const pause = 200 * time.Millisecond
	Each(t, ranks, func(r *Rank) error { return r.exchangeAndCheck(1-r.Index, 0, 1-r.Index, 0, 8, false, false) })
	ranks[0].Sleeps = 0
	began := time.Now()
	Each(t, ranks, func(r *Rank) error {
		if r.Index == 0 {
			return r.expect(1, 1, 8)
		}
		time.Sleep(pause)
		return r.Send(0, Message(1, 8))
	})
	// A descriptor that stays ready would end every sleep at once.
	if got, most := ranks[0].Sleeps, int(time.Since(began)/(5*time.Millisecond)); got > most {
		t.Errorf("the rank woke %d times in %v", got, time.Since(began))
	}
}

func outlivesClose(t *testing.T, ranks []*Rank) {
	lengths := []int{200 << 10, 1, 3000, 70}
	Each(t, ranks, func(r *Rank) (err error) {
		for n, length := range lengths {
			if r.Index == 0 {
				err = errors.Join(err, r.Send(1, Message(n, length)))
			} else {
				time.Sleep(20 * time.Millisecond)
				err = errors.Join(err, r.expect(0, n, length))
			}
		}
		if r.Index == 0 {
			r.Transport.Close()
			return err
		}
		return errors.Join(err, brokenLink(r.Recv(0, make([]byte, 1)), 0))
	})
}

func sendToClosed(t *testing.T, ranks []*Rank) {
	Each(t, ranks, func(r *Rank) error { return r.exchangeAndCheck(1-r.Index, 0, 1-r.Index, 0, 8, false, false) })
	ranks[1].Transport.Close()
	Each(t, ranks[:1], func(r *Rank) (err error) {
		for n := 0; n < 100 && err == nil; n++ {
			err = r.Send(1, Message(n, 1<<20))
		}
		return brokenLink(err, 1)
	})
}

func brokenLink(err error, rank int) error {
	if link, ok := errors.AsType[*inter.LinkError](err); !ok || link.Rank != rank {
		return errors.Join(fmt.Errorf("want a LinkError that names rank %d", rank), err)
	}
	return nil
}

// Ranks that disagree on a call disagree on the length of its first message. The
// receiver must get to see the signature, with no help from the other direction.
func mismatch(t *testing.T, factory Factory) {
	for _, lengths := range [][2]int{{0, 8}, {0, 100_000}, {100_000, 0}, {100_000, 50_000}, {50_000, 100_000}} {
		ranks := Start(t, 2, factory)
		seen := make(chan struct{})
		Each(t, ranks, func(r *Rank) error {
			out := Message(0, call.SignatureBytes+lengths[r.Index])
			if r.Index == 0 {
				return r.Until(func(w *wait.Waiter) (moved, done bool, err error) {
					n, err := r.Transport.Send(w, 1, out)
					select {
					case <-seen:
						return false, true, err
					default:
						out = out[n:]
						return n > 0, len(out) == 0, err
					}
				})
			}
			defer close(seen)
			in, got := make([]byte, len(out)), 0
			err := r.Until(func(w *wait.Waiter) (moved, done bool, err error) {
				n, err := r.Transport.Recv(w, 0, in[got:])
				got += n
				return n > 0, got >= call.SignatureBytes, err
			})
			if err == nil && !bytes.Equal(in[:call.SignatureBytes], out[:call.SignatureBytes]) {
				return fmt.Errorf("with payloads of %v bytes, the signature is wrong", lengths)
			}
			return err
		})
	}
}
