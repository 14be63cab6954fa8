package gpucomm

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
)

// Between IPC domains, a message passes in pieces through pinned memory at both ends:
//
//	buffer --copy--> half ==message of the world==> half --copy--> buffer
//
// While one half crosses, the other is copied. The receiver takes its link before it sends the CTS, and the
// sender takes its own afterwards. So whoever holds an outbound link can finish, and ranks cannot deadlock.

// pinnedLinks is how many such messages a rank sends at a time, and how many it receives.
const pinnedLinks = 4

// A pinnedPool has the links of one direction. The program's messages leave one to the collectives: when a rank fails
// after a collective, the others' messages end only once they have finished it too, so it must not wait for those.
type pinnedPool struct {
	links   pool[*pinnedLink]
	permits pool[struct{}] // one fewer than the links
}

func newPinnedPool() pinnedPool {
	p := pinnedPool{make(pool[*pinnedLink], pinnedLinks), make(pool[struct{}], pinnedLinks-1)}
	for range cap(p.permits) {
		p.permits.put(struct{}{})
	}
	return p
}

// withLink runs body with a link of a pool's.
func (t *transfer) withLink(ctx context.Context, p pinnedPool, body func(context.Context, *pinnedLink) error) error {
	if t.Tag != blockTag {
		permit, err := p.permits.take(ctx, t.rank)
		if err != nil {
			return err
		}
		defer p.permits.put(permit)
	}
	l, err := p.links.take(ctx, t.rank)
	if err != nil {
		return err
	}
	defer p.links.put(l)
	// Or each transfer that has queued for a link would in turn give a stuck stream its last chance.
	if failures := t.world.Failures(); failures.Revoked() && !failures.IsFinishing() {
		if cause := failures.Cause(); cause != nil {
			return cause
		}
	}
	return body(ctx, l)
}

// A pinnedLink carries one message at a time. Only the latest copy on its stream can be unfinished.
type pinnedLink struct {
	stream cuda.Stream
	halves [2][]byte // the first is the one that the latest copy does not use
}

// pinnedPieceBytes is the host's own chunk.
func (l *layout) pinnedPieceBytes() int { return l.chunkBytes / hostChunks }

func (c *Comm) openPinnedLinks() error {
	bytes := c.pinnedPieceBytes()
	pinned, err := c.driver.AllocPinned(2 * pinnedLinks * 2 * bytes)
	if err != nil {
		return err
	}
	c.owned.add(addressOf(pinned), func() error { return c.driver.FreePinned(pinned) })
	c.links.outbound, c.links.inbound = newPinnedPool(), newPinnedPool()
	for i := range 2 * pinnedLinks {
		l := &pinnedLink{halves: [2][]byte{pinned[2*i*bytes:][:bytes], pinned[(2*i+1)*bytes:][:bytes]}}
		if l.stream, err = c.newLinkStream(); err != nil {
			return err
		}
		[]pinnedPool{c.links.outbound, c.links.inbound}[i%2].links.put(l)
	}
	return nil
}

// nextHalf returns the half that is free, cut to the bytes that are left if they are fewer.
func (l *pinnedLink) nextHalf(left int) []byte { return l.halves[0][:min(left, len(l.halves[0]))] }

// copy queues a copy to or from the half that was free.
func (t *transfer) copy(l *pinnedLink, dst, src cuda.Ptr, bytes int) error {
	l.halves[0], l.halves[1] = l.halves[1], l.halves[0]
	return t.queue(l.stream, func() error { return t.driver.Copy(dst, src, bytes, l.stream) })
}

func (t *transfer) sendThroughHost(ctx context.Context, l *pinnedLink) (err error) {
	var copied []byte
	for at := 0; err == nil; at += len(copied) {
		half := l.nextHalf(t.Data.bytes() - at)
		if len(half) > 0 {
			err = t.copy(l, addressOf(half), t.Data.Start.Plus(at), len(half))
		}
		if err == nil && len(copied) > 0 {
			err = t.world.Transfer(ctx, call.SendRecv, t.forward(copied))
		}
		if copied = half; err != nil || len(half) == 0 {
			break
		}
		err = t.within(func() error { return t.await(ctx, l.stream) })
	}
	return err
}

func (t *transfer) receiveThroughHost(ctx context.Context, l *pinnedLink) error {
	if err := t.world.Transfer(ctx, call.SendRecv, t.reply()); err != nil {
		return err
	}
	for at := 0; at < t.Data.bytes(); at += t.pinnedPieceBytes() {
		half := l.nextHalf(t.Data.bytes() - at)
		if err := t.world.Transfer(ctx, call.SendRecv, t.forward(half)); err != nil {
			return err
		}
		// The copy before this one must leave the half that is filled next.
		if err := t.within(func() error { return t.await(ctx, l.stream) }); err != nil {
			return err
		}
		if err := t.copy(l, t.Data.Start.Plus(at), addressOf(half), len(half)); err != nil {
			return err
		}
	}
	return nil
}
