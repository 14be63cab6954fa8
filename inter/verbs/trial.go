package verbs

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/edsrzf/mmap-go"
	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// trialBytes is long enough to need a send, a grant and a write of several full packets. So
// the trial fails on a path whose MTU is too low, which drops those.
const trialBytes = 2 * shortBytes

// Probe checks that this process could lead a lane of a large job on a port.
func Probe(port Port) error {
	chunks, err := mmap.MapRegion(nil, config.MaxChunk, mmap.RDWR, mmap.ANON, 0)
	if err != nil {
		return err
	}
	transports, err := Open(nil, []Lane{{Port: port, Peers: linksPerBlock, Chunks: chunks}}, zap.NewNop())
	if err == nil {
		_, err = transports[0].device.NewQueue(sendDepth, linkSlots)
		transports[0].Close()
	}
	return errors.Join(err, chunks.Unmap())
}

// Trial passes a long message round a ring of the lane's leaders, who all call it.
// It has no timeout of its own: w's Monitor must end it if a peer never answers.
func (t *Transport) Trial(w *wait.Waiter, to, from int) error {
	defer func() { t.counts = counts{} }()
	defer w.Moved()
	sent, received := t.Inbox()[:trialBytes], t.Inbox()[trialBytes:][:trialBytes]
	for i := range sent {
		sent[i] = byte(i % 251)
	}
	var err error
	for out, in := sent, received; len(out)+len(in) > 0 && err == nil; {
		var nSent, nReceived int
		if len(out) > 0 {
			nSent, err = t.Send(w, to, out)
		}
		if len(in) > 0 && err == nil {
			nReceived, err = t.Recv(w, from, in)
		}
		out, in = out[nSent:], in[nReceived:]
		if len(out) > 0 {
			w.OnRemote(to)
		}
		if len(in) > 0 {
			w.OnRemote(from)
		}
		if err == nil {
			err = w.Turn(nSent+nReceived > 0)
		}
	}
	if err == nil && !bytes.Equal(sent, received) {
		err = errors.New("the data arrived changed")
	}
	if err != nil {
		return fmt.Errorf("a trial exchange on %v failed: %w", t.lane.Port, err)
	}
	return nil
}
