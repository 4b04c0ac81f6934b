package prompt

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
)

// A server's memory has two generations, of which the older is forgotten when the newer has reached either limit.
const (
	generationBlocks = 4096
	generationBytes  = 3 << 20
)

// Server is what the rule knows of one member. Its zero value is ready for use.
type Server struct {
	catalog.Catalog
	// queued is the uncached bytes of the requests that have had no token yet.
	queued atomic.Int64
	// unanswered counts those requests.
	unanswered atomic.Int64
	// sent counts the bytes of all prompts, and expected those of them that it was taken to have cached.
	sent, expected atomic.Int64

	// tokenAt is when it has last begun to answer any prompt, in Unix nanoseconds.
	tokenAt atomic.Int64
	// quitters has the clients that have given up on it since, or is nil. A list is never edited.
	quitters atomic.Pointer[[]uint64]

	mu sync.RWMutex
	// newer and older have hashes of blocks and marks. A block's value counts the conversations that have begun with it.
	newer, older map[uint64]uint16
	newerBytes   int
	running      []*Prompt
	// runningByModel counts those that name a listed model.
	runningByModel map[string]int
	// model is the last that it was asked for, at modelUsed.
	model     string
	modelUsed time.Time
	// wasSick belongs to the caller of NoteHealth.
	wasSick bool
}

// match is what a server is taken to have of a prompt.
type match struct {
	// bytes may go beyond the whole blocks.
	blocks, bytes int
	// own is set if that is an earlier turn of the conversation, and no start that it shares with others.
	own bool
	// sharers counts the conversations that have begun with those blocks, and inFlight the running requests that have all of the match.
	sharers, inFlight int
}

func (s *Server) match(p *Prompt) match {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.matchLocked(p)
}

func (s *Server) matchLocked(p *Prompt) (m match) {
	for _, block := range p.blocks {
		sharers, has := s.find(block)
		if !has {
			break
		}
		m.blocks, m.sharers = m.blocks+1, int(sharers)
	}
	m.bytes = blockEnd(m.blocks)
	switch {
	case s.has(p.keyMark()):
		m.own, m.bytes = true, max(m.bytes, p.keySize)
	case p.cut && s.has(p.opening):
		m.own, m.bytes = true, p.Size
	case p.tail != nil:
		for hash, length := range p.endsAfter(m.blocks) {
			if s.has(hash) {
				m.own, m.bytes = true, length
			}
		}
	}
	for _, other := range s.running {
		sameBlocks := m.blocks == 0 || len(other.blocks) >= m.blocks && other.blocks[m.blocks-1] == p.blocks[m.blocks-1]
		if sameBlocks && (!m.own || other.key == p.key) {
			m.inFlight++
		}
	}
	return m
}

func (s *Server) find(hash uint64) (sharers uint16, has bool) {
	sharers, has = s.newer[hash]
	if !has {
		sharers, has = s.older[hash]
	}
	return sharers, has
}

func (s *Server) has(hash uint64) bool {
	_, has := s.find(hash)
	return has
}

// Knows reports whether the server has had an earlier turn of a conversation.
func (s *Server) Knows(p *Prompt) bool { return s.match(p).own }

// remember notes a block or a mark, which stands for so many bytes. It needs mu.
func (s *Server) remember(hash uint64, bytes int, newSharer bool) {
	sharers, _ := s.find(hash)
	if s.newer == nil || len(s.newer) >= generationBlocks || s.newerBytes >= generationBytes {
		s.older, s.newer, s.newerBytes = s.newer, map[uint64]uint16{}, 0
	}
	if _, has := s.newer[hash]; !has {
		s.newerBytes += bytes
	}
	if newSharer && sharers < math.MaxUint16 {
		sharers++
	}
	s.newer[hash] = sharers
}

// NoteToken records that the server has begun to answer a prompt.
func (s *Server) NoteToken() {
	s.tokenAt.Store(time.Now().UnixNano())
	s.quitters.Store(nil)
}

// NoteGivenUp records that a client has given up a prompt that was sent at some time.
// It reports whether that counts against the server, as it does if the server has answered nobody since.
func (s *Server) NoteGivenUp(client uint64, sentAt time.Time) bool {
	if s.tokenAt.Load() > sentAt.UnixNano() {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.IsStalledFor(client) {
		s.quitters.Store(new(append(slices.Clone(s.listQuitters()), client)))
	}
	return true
}

// maxQuitters is how many clients must give up on a server before that speaks for all others.
const maxQuitters = 3

// IsStalledFor reports whether a client, or several others, have given up on the server since it last answered any.
func (s *Server) IsStalledFor(client uint64) bool {
	quitters := s.listQuitters()
	return len(quitters) >= maxQuitters || slices.Contains(quitters, client)
}

func (s *Server) listQuitters() []uint64 {
	if quitters := s.quitters.Load(); quitters != nil {
		return *quitters
	}
	return nil
}

// NoteHealth has a server forget its prompts when it becomes unhealthy. Calls must not overlap.
func (s *Server) NoteHealth(isSick bool) {
	if isSick && !s.wasSick {
		s.Forget()
	}
	s.wasSick = isSick
}

// Forget drops the prompts that a server is taken to have cached, and has its list asked for again. It is for one that has been down.
func (s *Server) Forget() {
	s.Expire()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newer, s.older, s.model = nil, nil, ""
}

// Running counts its prompts in flight.
func (s *Server) Running() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.running)
}

// RunningBeside counts the prompts in flight that compete with one for a model's name.
// A server with several models, such as Ollama, runs each with slots of its own.
func (s *Server) RunningBeside(name string) int {
	list := s.Latest()
	if !list.HasSeveralModels() || !list.Has(name) {
		return s.Running()
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.runningByModel[list.ModelOf(name)]
}

// Unanswered counts its prompts in flight that have had no token yet.
func (s *Server) Unanswered() int { return int(s.unanswered.Load()) }

// SlotsFor returns the slots that the server has told for a model's name, or 0, and how many of them are taken.
func (s *Server) SlotsFor(name string) (slots, taken int) {
	told := s.Slots()
	if told.ByModel == nil {
		return told.Total, s.Running()
	}
	model := s.Latest().ModelOf(name)
	s.mu.RLock()
	defer s.mu.RUnlock()
	return told.ByModel[model], s.runningByModel[model]
}

// ShownSlots returns the slots that the server has told. For a router, they are those of the models at work, or else of its largest.
func (s *Server) ShownSlots() int {
	told := s.Slots()
	s.mu.RLock()
	defer s.mu.RUnlock()
	atWork, largest := 0, 0
	for model, slots := range told.ByModel {
		largest = max(largest, slots)
		if s.runningByModel[model] > 0 {
			atWork += slots
		}
	}
	return cmp.Or(told.Total, atWork, largest)
}

// Reading is a snapshot of a server, in bytes.
type Reading struct{ Queued, Sent, Expected int64 }

// Reading takes a snapshot.
func (s *Server) Reading() Reading { return Reading{s.queued.Load(), s.sent.Load(), s.expected.Load()} }
