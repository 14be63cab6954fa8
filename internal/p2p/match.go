package p2p

// Matching is pure, and costs O(1) for each message however many wait.

// A node is an element's place in a queue. It lies in the element, so queueing allocates nothing.
type node[T any] struct {
	next    *node[T]
	element *T
}

// A queue is first in, first out. Its zero value is empty.
type queue[T any] struct{ first, last *node[T] }

func (q *queue[T]) isEmpty() bool { return q.first == nil }

// push adds an element, whose node is in no queue.
func (q *queue[T]) push(element *T, n *node[T]) {
	*n = node[T]{element: element}
	q.pushAll(&queue[T]{n, n})
}

// pushAll moves all of other's elements to the end of q.
func (q *queue[T]) pushAll(other *queue[T]) {
	switch {
	case other.isEmpty():
	case q.isEmpty():
		*q = *other
	default:
		q.last.next, q.last = other.first, other.last
	}
	*other = queue[T]{}
}

// peek returns the first element, or nil.
func (q *queue[T]) peek() *T {
	if q.first == nil {
		return nil
	}
	return q.first.element
}

// pop removes the first element, or returns nil.
func (q *queue[T]) pop() *T {
	n := q.first
	if n == nil {
		return nil
	}
	q.first = n.next
	if q.first == nil {
		q.last = nil
	}
	return n.element
}

// byTag is a queue for each tag. Most programs have one tag in use at a time, and that needs no map.
type byTag[T any] struct {
	tag    int64
	tagged queue[T]
	others map[int64]queue[T] // none is empty
}

func (b *byTag[T]) isEmpty() bool { return b.tagged.isEmpty() && len(b.others) == 0 }

func (b *byTag[T]) push(tag int64, element *T, n *node[T]) {
	if b.isEmpty() {
		b.tag = tag
	}
	if tag == b.tag {
		b.tagged.push(element, n)
		return
	}
	if b.others == nil {
		b.others = map[int64]queue[T]{}
	}
	q := b.others[tag]
	q.push(element, n)
	b.others[tag] = q
}

func (b *byTag[T]) peek(tag int64) *T {
	q := b.tagged
	if tag != b.tag {
		q = b.others[tag]
	}
	return q.peek()
}

func (b *byTag[T]) pop(tag int64) *T {
	if tag == b.tag {
		return b.tagged.pop()
	}
	q, isKnown := b.others[tag]
	if !isKnown {
		return nil
	}
	element := q.pop()
	if q.isEmpty() {
		delete(b.others, tag)
	} else {
		b.others[tag] = q
	}
	return element
}

// A matcher pairs the messages of one sender with this rank's receives from it. Within a tag,
// the k-th message sent goes to the k-th receive begun, in whatever order the messages arrive.
type matcher struct {
	posted     byTag[transfer]      // receives that have no message yet
	unexpected byTag[envelope]      // messages that have no receive yet
	anyone     *matcher             // if not nil, it has the receives from any sender
	nextSeq    uint32               // of the message to match next
	early      map[uint32]*envelope // messages that have overtaken it, since it was relayed or lacked credit
}

// post returns the message for a receive. If that has not arrived, it keeps the receive and returns nil.
func (m *matcher) post(t *transfer) *envelope {
	message := m.unexpected.pop(t.Tag)
	if message == nil {
		m.posted.push(t.Tag, t, &t.node)
	}
	return message
}

// arrive takes in a message. It calls matched for that, and for those that it has held up, if their receives have begun.
func (m *matcher) arrive(message *envelope, matched func(*envelope, *transfer)) {
	if message.seq != m.nextSeq {
		if m.early == nil {
			m.early = map[uint32]*envelope{}
		}
		m.early[message.seq] = message
		return
	}
	for message != nil {
		if t := m.popReceive(message.tag); t != nil {
			matched(message, t)
		} else {
			m.unexpected.push(message.tag, message, &message.node)
		}
		m.nextSeq++
		if len(m.early) == 0 {
			return
		}
		message = m.early[m.nextSeq]
		delete(m.early, m.nextSeq)
	}
}

// popReceive removes the receive that began first, of those that a message with a tag can go to. It is nil if there is none.
func (m *matcher) popReceive(tag int64) *transfer {
	if m.anyone != nil && !m.anyone.posted.isEmpty() {
		if own, other := m.posted.peek(tag), m.anyone.posted.peek(tag); other != nil && (own == nil || other.number < own.number) {
			return m.anyone.posted.pop(tag)
		}
	}
	return m.posted.pop(tag)
}

// otherTag returns the least tag of a program's, apart from one, that an unexpected message has.
func (m *matcher) otherTag(except int64) (least int64, found bool) {
	consider := func(tag int64) {
		if tag >= 0 && tag != except && (!found || tag < least) {
			least, found = tag, true
		}
	}
	if !m.unexpected.tagged.isEmpty() {
		consider(m.unexpected.tag)
	}
	for tag := range m.unexpected.others {
		consider(tag)
	}
	return least, found
}

// credit bounds what a sender may have sent eagerly and its receiver not yet received. Both counts wrap.
type credit struct {
	spent, refunded uint32
	window          int
}

// isLeft reports whether one more message may go eagerly.
func (c credit) isLeft() bool { return int(c.spent-c.refunded) < c.window }

func creditFor(bytes int) uint32 { return uint32(bytes + envelopeBytes) }
