package p2p

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/plan"
)

// The naive rule: the k-th message of a tag goes to the k-th receive of that tag.
func TestMatchingFollowsTheOrderOfSendingWithinEachTag(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		m := matcher{nextSeq: math.MaxUint32 - 10} // the count wraps on the way
		messages, receives := make([]*envelope, 40), make([]*transfer, 40)
		wanted := map[int64][]*envelope{}
		for i, tags := 0, 1+random.Int64N(6); i < len(messages); i++ {
			tag := random.Int64N(tags) - 1
			messages[i], receives[i] = &envelope{header: header{tag: tag, seq: m.nextSeq + uint32(i)}}, &transfer{Op: Op{Tag: tag}}
			wanted[tag] = append(wanted[tag], messages[i])
		}
		random.Shuffle(len(receives), func(i, j int) { receives[i], receives[j] = receives[j], receives[i] })
		for range random.IntN(20) { // some overtake others
			i, j := random.IntN(len(messages)), random.IntN(len(messages))
			messages[i], messages[j] = messages[j], messages[i]
		}

		got := map[*transfer]*envelope{}
		for arrived, posted := 0, 0; arrived < len(messages) || posted < len(receives); {
			if posted == len(receives) || arrived < len(messages) && random.IntN(2) == 0 {
				m.arrive(messages[arrived], func(message *envelope, t *transfer) { got[t] = message })
				arrived++
			} else {
				got[receives[posted]] = m.post(receives[posted])
				posted++
			}
		}
		for i, receive := range receives {
			if got[receive] != wanted[receive.Tag][0] {
				t.Fatalf("seed %d: receive %d got %+v, want %+v", seed, i, got[receive], wanted[receive.Tag][0])
			}
			wanted[receive.Tag] = wanted[receive.Tag][1:]
		}
		if !m.posted.isEmpty() || !m.unexpected.isEmpty() || len(m.early) > 0 {
			t.Fatalf("seed %d: something is left over: %+v", seed, m)
		}
	}
}

func TestCreditLastsUntilTheWindowIsFull(t *testing.T) {
	c, sent := credit{spent: math.MaxUint32 - 5, refunded: math.MaxUint32 - 5, window: WindowBytes}, 0
	for ; c.isLeft(); sent++ {
		c.spent += creditFor(EagerBytes)
	}
	if c.refunded += creditFor(EagerBytes); sent != WindowBytes/EagerBytes || !c.isLeft() {
		t.Errorf("%d messages went, and after one refund the credit is %+v", sent, c)
	}
}

func TestOnlyProgressAmongEarlierTransfersRestartsAClock(t *testing.T) {
	l, begun := new(link), uint64(0)
	begin := func() *address {
		a := &address{link: l, transfer: &transfer{number: begun, request: new(Request)}}
		a.joinPending()
		begun++
		return a
	}
	idleAfterASecond := func() time.Duration {
		l.receives.awaited = 1
		l.receives.tick(time.Second, begun, false)
		return l.receives.idle / time.Second
	}
	oldest, second, newest := begin(), begin(), begin()
	idleAfterASecond()
	for _, step := range []struct {
		what string
		act  func()
		idle time.Duration
	}{
		{"nothing", func() {}, 1},
		{"a later transfer", func() { begin().leavePending() }, 2},
		{"one that was queued already", second.leavePending, 0},
		{"nothing", func() {}, 1},
		{"a longer queue", func() { begin(); newest = begin() }, 2},
		{"the newest of that", func() { newest.leavePending() }, 0},
		{"a step of the oldest", func() { oldest.transfer.request.moves++ }, 0},
		{"nothing", func() {}, 1},
		{"the oldest's end", oldest.leavePending, 0},
	} {
		if step.act(); idleAfterASecond() != step.idle {
			t.Errorf("after %s the clock shows %v", step.what, l.receives.idle)
		}
	}
}

func TestWindowsGrowWithTheLinkWithinOneBudget(t *testing.T) {
	far := plan.Link{RoundTrip: 100 * time.Millisecond, Rate: 1 << 30}
	for peers, want := range map[int]int{1: maxWindowBytes, 32: windowBudget / 32, 1000: WindowBytes} {
		if window := windowFor(far, peers); window != want {
			t.Errorf("with %d peers the window is %d, want %d", peers, window, want)
		}
	}
}
