package prompt

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// The most that waits in one queue. Bodies wait in memory, and must leave room for those of other requests.
const MaxWaiting, MaxWaitingBytes = 1024, 32 << 20

// Queue has the requests that wait for a slot: each client's in order, and the clients in turn. Its zero value is ready for use.
type Queue struct {
	mu sync.Mutex
	// clients has those with a request that waits or runs, and inLine the first kind.
	clients map[uint64]*client
	inLine  []*client
	turns   uint64
	bytes   int
	reading QueueReading
}

// QueueReading is a snapshot of a queue. Waits counts the requests that have waited, and Waited adds their times.
type QueueReading struct {
	Waiting int
	Waits   uint64
	Waited  time.Duration
	// Clients counts those with a request that waits or runs.
	Clients int
}

type client struct {
	waiting []*Ticket
	running int
	// turn is when it was last served, or got in line.
	turn uint64
}

// Ticket is one request's place.
type Ticket struct {
	// Client is a hash that tells clients apart.
	Client uint64
	// Line is equal for tickets that wait for the same slots, or "" if that is not known. Take may set it.
	Line  string
	Bytes int
	// Urgent puts a request that is sent again before its client's others.
	Urgent bool
	// Take takes a slot, or reports that none is free. The queue calls it under its lock, from any goroutine,
	// with the number of tickets that wait.
	Take func(waiting int) bool

	served chan struct{}
	since  time.Time
}

// Enter takes a slot for a ticket or puts it in line, and returns a channel that is closed once it has one.
// That is nil if the queue is full. Otherwise Leave has to follow.
func (q *Queue) Enter(t *Ticket) (served <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	// A slot may have come free that nobody has been told of yet.
	q.serve()
	taken := t.Take(q.reading.Waiting)
	if !taken && (q.reading.Waiting >= MaxWaiting || q.bytes+t.Bytes > MaxWaitingBytes) {
		return nil
	}
	if q.clients == nil {
		q.clients = map[uint64]*client{}
	}
	c := cmp.Or(q.clients[t.Client], new(client))
	q.clients[t.Client], t.served = c, make(chan struct{})
	if taken {
		c.running++
		close(t.served)
		return t.served
	}
	if len(c.waiting) == 0 {
		q.turns++
		c.turn, q.inLine = q.turns, append(q.inLine, c)
	}
	place := len(c.waiting)
	if t.Urgent {
		place = 0
	}
	c.waiting, t.since = slices.Insert(c.waiting, place, t), time.Now()
	q.reading.Waiting++
	q.bytes += t.Bytes
	return t.served
}

// Withdraw takes a ticket out of the line, in place of Leave. It reports false if the ticket has been served by now.
func (q *Queue) Withdraw(t *Ticket) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	c := q.clients[t.Client]
	if !slices.Contains(c.waiting, t) {
		return false
	}
	q.dequeue(c, t)
	q.forgetIfIdle(t.Client)
	return true
}

// Leave is called once a served ticket has given its slot back.
func (q *Queue) Leave(t *Ticket) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.clients[t.Client].running--
	q.forgetIfIdle(t.Client)
	q.serve()
}

// Serve looks for slots that have come free in another way, as when a server is back.
func (q *Queue) Serve() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.serve()
}

// ForgetLines has every waiting ticket find out anew which slots it waits for.
func (q *Queue) ForgetLines() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, c := range q.inLine {
		for _, t := range c.waiting {
			t.Line = ""
		}
	}
}

// Reading takes a snapshot.
func (q *Queue) Reading() QueueReading {
	q.mu.Lock()
	defer q.mu.Unlock()
	reading := q.reading
	reading.Clients = len(q.clients)
	return reading
}

func (q *Queue) forgetIfIdle(id uint64) {
	if c := q.clients[id]; c.running == 0 && len(c.waiting) == 0 {
		delete(q.clients, id)
	}
}

func (q *Queue) dequeue(c *client, t *Ticket) {
	c.waiting = slices.DeleteFunc(c.waiting, func(other *Ticket) bool { return other == t })
	if len(c.waiting) == 0 {
		q.inLine = slices.DeleteFunc(q.inLine, func(other *client) bool { return other == c })
	}
	q.bytes -= t.Bytes
	q.reading.Waiting--
	q.reading.Waits++
	q.reading.Waited += time.Since(t.since)
}

func (q *Queue) serve() {
	if len(q.inLine) == 0 {
		return
	}
	full := map[string]bool{}
	for q.serveOne(full) {
	}
}

// serveOne begins with the client that holds the fewest slots, so that one who chats is next beside one with a batch.
// full has the lines that no slot is free for.
func (q *Queue) serveOne(full map[string]bool) bool {
	slices.SortFunc(q.inLine, func(a, b *client) int { return cmp.Or(cmp.Compare(a.running, b.running), cmp.Compare(a.turn, b.turn)) })
	for _, c := range q.inLine {
		for _, t := range c.waiting {
			if full[t.Line] {
				continue
			}
			if !t.Take(q.reading.Waiting) {
				// One that is sent again has fewer servers to choose from than the rest.
				full[t.Line] = !t.Urgent && t.Line != ""
				continue
			}
			q.turns++
			c.running, c.turn = c.running+1, q.turns
			q.dequeue(c, t)
			close(t.served)
			return true
		}
	}
	return false
}
