package prompt

import (
	"slices"
	"time"
)

// Job is a prompt on a server. The zero value is none.
type Job struct {
	server *Server
	prompt *Prompt
	// unread is what it adds to the server's queue, and known how many of its blocks the server had.
	unread, known int
	// model is "" unless the server lists the prompt's.
	model  string
	isRead bool
}

// Start notes that a prompt is sent to the server. name is that of its model, and may be empty.
func (s *Server) Start(p *Prompt, name string) Job {
	model := s.Latest().ModelOf(name)
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.matchLocked(p)
	for i, block := range p.blocks {
		s.remember(block, blockEnd(i+1)-blockEnd(i), !m.own)
	}
	for _, mark := range p.marks() {
		s.remember(mark, 0, false)
	}
	s.running = append(s.running, p)
	if model != "" {
		s.model, s.modelUsed = model, time.Now()
		if s.runningByModel == nil {
			s.runningByModel = map[string]int{}
		}
		s.runningByModel[model]++
	}
	s.unanswered.Add(1)
	s.queued.Add(int64(p.Size - m.bytes))
	s.sent.Add(int64(p.Size))
	s.expected.Add(int64(m.bytes))
	return Job{server: s, prompt: p, unread: p.Size - m.bytes, known: m.blocks, model: model}
}

// Read takes the job out of the server's queue.
func (j *Job) Read() {
	if j.server != nil && !j.isRead {
		j.isRead = true
		j.server.unanswered.Add(-1)
		j.server.queued.Add(-int64(j.unread))
		j.unread = 0
	}
}

// Fail is for a prompt that the server has not read. The conversation's next turn is then free to go elsewhere.
func (j *Job) Fail() {
	s := j.server
	if s == nil {
		return
	}
	j.Read()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, hash := range slices.Concat(j.prompt.blocks[j.known:], j.prompt.marks()) {
		delete(s.newer, hash)
		delete(s.older, hash)
	}
}

// Cancel is for a prompt that was never sent.
func (j *Job) Cancel() {
	if j.server == nil {
		return
	}
	j.server.sent.Add(-int64(j.prompt.Size))
	j.server.expected.Add(-int64(j.prompt.Size - j.unread))
	j.Fail()
}

// End gives back the job's slot. It may be called again.
func (j *Job) End() {
	s := j.server
	if s == nil {
		return
	}
	j.Read()
	s.mu.Lock()
	defer s.mu.Unlock()
	at := slices.Index(s.running, j.prompt)
	s.running = slices.Delete(s.running, at, at+1)
	if s.runningByModel[j.model] > 1 {
		s.runningByModel[j.model]--
	} else {
		delete(s.runningByModel, j.model)
	}
	*j = Job{}
}
