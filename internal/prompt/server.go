package prompt

import (
	"sync"
	"sync/atomic"
)

// A server's memory has two generations, of which the older is forgotten when the newer has reached either limit.
const (
	generationBlocks = 4096
	generationBytes  = 3 << 20
)

// Server is what the rule knows of one member. Its zero value is ready for use.
type Server struct {
	// queued is the uncached bytes of the requests whose answer has not begun.
	queued atomic.Int64
	// sent counts the bytes of all prompts, and expected those of them that it was taken to have cached.
	sent, expected atomic.Int64

	mu           sync.RWMutex
	newer, older map[uint64]struct{}
	newerBytes   int
}

// cached returns how much of a prompt the server is taken to have. Less than half
// counts as nothing, since a system prompt that all requests share would herd them together.
func (s *Server) cached(p *Prompt) int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for blocks := len(p.blocks); blocks > 0 && 2*blockEnd(blocks) >= p.Size; blocks-- {
		if s.has(p.blocks[blocks-1]) {
			return blockEnd(blocks)
		}
	}
	return 0
}

func (s *Server) has(block uint64) bool {
	if _, known := s.newer[block]; known {
		return true
	}
	_, known := s.older[block]
	return known
}

// remember returns how many of the prompt's first blocks were known before.
func (s *Server) remember(p *Prompt) (known int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for known < len(p.blocks) && s.has(p.blocks[known]) {
		known++
	}
	for i, block := range p.blocks {
		if s.newer == nil || len(s.newer) >= generationBlocks || s.newerBytes >= generationBytes {
			s.older, s.newer, s.newerBytes = s.newer, map[uint64]struct{}{}, 0
		}
		if _, has := s.newer[block]; !has {
			s.newer[block] = struct{}{}
			s.newerBytes += blockEnd(i+1) - blockEnd(i)
		}
	}
	return known
}

// Forget is for a server that has been down.
func (s *Server) Forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newer, s.older = nil, nil
}

// Reading is a snapshot of a server, in bytes.
type Reading struct{ Queued, Sent, Expected int64 }

// Reading takes a snapshot.
func (s *Server) Reading() Reading { return Reading{s.queued.Load(), s.sent.Load(), s.expected.Load()} }

// Queued is a request in a server's queue. The zero value is none.
type Queued struct {
	server *Server
	bytes  int
	// added has the blocks that the request has brought.
	added []uint64
}

// Enqueue notes that a prompt is sent to the server.
func (s *Server) Enqueue(p *Prompt) Queued {
	known := s.remember(p)
	q := Queued{s, p.Size - blockEnd(known), p.blocks[known:]}
	s.queued.Add(int64(q.bytes))
	s.sent.Add(int64(p.Size))
	s.expected.Add(int64(blockEnd(known)))
	return q
}

// Done takes the request out of the queue, and may be called again.
func (q *Queued) Done() {
	if q.server != nil {
		q.server.queued.Add(-int64(q.bytes))
	}
	*q = Queued{}
}

// Fail is Done for a prompt that the server has not read.
func (q *Queued) Fail() {
	if s := q.server; s != nil {
		s.mu.Lock()
		for _, block := range q.added {
			delete(s.newer, block)
			delete(s.older, block)
		}
		s.mu.Unlock()
	}
	q.Done()
}
