package torchstore

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// MaxRequest is the most bytes in one request. PyTorch's own server takes 8 MiB in a value.
const MaxRequest = 64 << 20

// A Server holds the keys. It has no goroutine and no socket: one caller feeds it the bytes of all its clients.
type Server struct {
	values map[string]string
	queues map[string][]string
	// waiting has the clients that wait, by the key that each needs next.
	waiting map[string]map[*Client]bool
}

// NewServer returns a server that has some keys already. PyTorch puts a slash before each.
func NewServer(values map[string]string) *Server {
	return &Server{values: values, queues: map[string][]string{}, waiting: map[string]map[*Client]bool{}}
}

// A Client is the server's side of one connection.
type Client struct {
	*Server
	reply   func([]byte)
	unread  []byte
	isValid bool

	// A client that waits needs all its keys to exist and, in a barrier, to hold a count of at least arrivals.
	keys     []string
	arrivals int
}

// Accept adds a client, whose answers go to reply.
func (s *Server) Accept(reply func([]byte)) *Client { return &Client{Server: s, reply: reply} }

// Receive answers the requests that some more bytes complete. After an error the caller closes the client.
func (c *Client) Receive(data []byte) error {
	for c.unread = append(c.unread, data...); len(c.unread) > 0; {
		query, r := c.unread[0], reader{rest: c.unread[1:]}
		if query > barrier || query != validate && !c.isValid {
			return fmt.Errorf("it does not know query %d", query)
		}
		texts, number := r.arguments(query)
		if r.isShort {
			break
		}
		c.unread = r.rest
		if answer := c.serve(query, texts, number); answer != nil {
			c.reply(answer)
		}
	}
	if len(c.unread) > MaxRequest {
		return fmt.Errorf("a request is longer than the limit of %d MiB", MaxRequest>>20)
	}
	return nil
}

// Close ends the client's wait, if it has one.
func (c *Client) Close() {
	if len(c.keys) > 0 {
		delete(c.waiting[c.keys[0]], c)
	}
	c.keys = nil
}

func (r *reader) arguments(query byte) (texts []string, number int) {
	switch query {
	case validate, ping:
		return nil, int(order.Uint32(r.take(4)))
	case get, deleteKey, queuePop, queueLen:
		return r.strings(1), 0
	case set, appendTo, queuePush:
		return r.strings(2), 0
	case compareSet:
		return r.strings(3), 0
	case add, barrier:
		return r.strings(1), r.number()
	case check, wait, multiGet:
		return r.strings(r.number()), 0
	case multiSet:
		return r.strings(2 * r.number()), 0
	}
	return nil, 0
}

func (c *Client) serve(query byte, texts []string, number int) (answer []byte) {
	key := slices.Concat(texts, []string{""})[0]
	value, exists := c.values[key]
	switch queue := c.queues[key]; query {
	case validate:
		c.isValid = number == magic
	case ping:
		return order.AppendUint32(nil, uint32(number))
	case set, multiSet:
		for pair := range slices.Chunk(texts, 2) {
			c.set(pair[0], pair[1])
		}
	case appendTo:
		c.set(key, value+texts[1])
	case compareSet:
		if value == texts[1] {
			value = texts[2]
			c.set(key, value)
		} else if !exists {
			value = texts[1]
		}
		return appendString(nil, value)
	case add:
		return appendNumber(nil, c.add(key, number))
	case get, multiGet:
		for _, key := range texts {
			answer = appendString(answer, c.values[key])
		}
	case deleteKey:
		before := len(c.values)
		delete(c.values, key)
		return appendNumber(nil, before-len(c.values))
	case numKeys:
		return appendNumber(nil, len(c.values))
	case listKeys:
		answer = appendNumber(nil, len(c.values))
		for key := range maps.Keys(c.values) {
			answer = appendString(answer, key)
		}
	case check:
		if slices.ContainsFunc(texts, c.lacks) {
			return []byte{notReady}
		}
		return []byte{ready}
	case wait, barrier:
		if c.Close(); query == barrier {
			c.add(key, 1)
		}
		c.keys, c.arrivals = texts, number
		c.goOn()
	case cancelWait:
		c.Close()
		return []byte{waitCanceled}
	case queuePush:
		c.queues[key] = append(queue, texts[1])
		c.wake(key, 1)
	case queueLen:
		return appendNumber(nil, len(queue))
	case queuePop:
		if answer = appendNumber(nil, len(queue)); len(queue) > 0 {
			answer, c.queues[key] = appendString(answer, queue[0]), queue[1:]
		}
	}
	return answer
}

func (s *Server) lacks(key string) bool {
	_, exists := s.values[key]
	return !exists && len(s.queues[key]) == 0
}

func (s *Server) set(key, value string) {
	s.values[key] = value
	s.wake(key, len(s.waiting[key]))
}

func (s *Server) count(key string) int {
	n, _ := strconv.Atoi(s.values[key]) // a new counter is 0
	return n
}

func (s *Server) add(key string, n int) int {
	n += s.count(key)
	s.set(key, strconv.Itoa(n))
	return n
}

// wake lets some of the clients that wait for a key go on.
func (s *Server) wake(key string, count int) {
	clients := slices.Collect(maps.Keys(s.waiting[key]))
	for _, c := range clients[:min(count, len(clients))] {
		delete(s.waiting[key], c)
		c.goOn()
	}
	if len(s.waiting[key]) == 0 {
		delete(s.waiting, key)
	}
}

// goOn ends the client's wait, or files it under the first key that it still needs.
func (c *Client) goOn() {
	for ; len(c.keys) > 0; c.keys = c.keys[1:] {
		if key := c.keys[0]; c.lacks(key) || c.arrivals > 0 && c.count(key) < c.arrivals {
			if c.waiting[key] == nil {
				c.waiting[key] = map[*Client]bool{}
			}
			c.waiting[key][c] = true
			return
		}
	}
	c.reply([]byte{stopWaiting})
}
