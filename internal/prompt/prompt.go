// Package prompt sends an LLM request to the server that will begin its answer soonest.
package prompt

import (
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// Blocks double in size up to blockSize, so that a short chat has some too.
const firstBlock, blockSize = 64, 2048

// Prompt is what the rule needs of a request. It holds no text.
type Prompt struct {
	// Key stands for the prompt up to the end of its first user message, or for all of a plain one.
	Key  string
	Size int
	// blocks has a hash of the prompt up to the end of each whole block.
	blocks []uint64
}

// blockEnd returns the length of a prompt's first so many blocks.
func blockEnd(blocks int) int {
	const growing = 6 // firstBlock << (growing - 1) is blockSize
	switch {
	case blocks == 0:
		return 0
	case blocks <= growing:
		return firstBlock << (blocks - 1)
	}
	return (blocks - growing + 1) * blockSize
}

// Footprint is the memory that the prompt takes.
func (p *Prompt) Footprint() int { return 8 * cap(p.blocks) }

// Builder makes a Prompt of a text.
type Builder struct {
	prompt Prompt
	hash   xxhash.Digest
	// pending has what is added and not hashed yet, since the many short pieces of JSON text are slow to hash one by one.
	pending []byte
}

// NewBuilder begins with no text.
func NewBuilder() *Builder {
	b := &Builder{pending: make([]byte, 0, 512)}
	b.hash.Reset()
	return b
}

// Add appends text.
func (b *Builder) Add(text []byte) {
	if len(b.pending)+len(text) <= cap(b.pending) {
		b.pending = append(b.pending, text...)
		return
	}
	b.flush()
	b.digest(text)
}

func (b *Builder) flush() {
	b.digest(b.pending)
	b.pending = b.pending[:0]
}

func (b *Builder) digest(text []byte) {
	for p := &b.prompt; len(text) > 0; {
		end := blockEnd(len(p.blocks) + 1)
		n, _ := b.hash.Write(text[:min(len(text), end-p.Size)])
		if text, p.Size = text[n:], p.Size+n; p.Size == end {
			p.blocks = append(p.blocks, b.hash.Sum64())
		}
	}
}

// EndKey makes the text so far the key, unless there is one.
func (b *Builder) EndKey() {
	b.flush()
	if b.prompt.Key == "" {
		b.prompt.Key = strconv.FormatUint(b.hash.Sum64(), 16)
	}
}

// Prompt returns the result.
func (b *Builder) Prompt() *Prompt {
	b.EndKey()
	return new(b.prompt)
}

// The parts of a request, in the order in which a server reads them.
const (
	model = iota
	tools
	system
	messages
	parts
)

var partOf = map[string]int{
	"model": model, "tools": tools,
	"system": system, "instructions": system, "systemInstruction": system, "system_instruction": system,
	"messages": messages, "input": messages, "contents": messages, "prompt": messages,
}

// Read returns the prompt in a request's body, or nil if there is none. urlModel is for APIs that name the model in the URL.
func Read(s *jsonscan.Scanner, urlModel string) *Prompt {
	var places [parts]*jsonscan.Mark
	for name := range s.Fields() {
		if part, known := partOf[string(name)]; known && places[part] == nil && s.Next() != jsonscan.Literal {
			places[part] = new(s.Mark())
		}
	}
	if places[messages] == nil || s.Err() != nil {
		return nil
	}
	r := reader{s, NewBuilder()}
	r.Add([]byte(urlModel))
	for part, place := range places {
		if place == nil {
			continue
		}
		if s.Seek(*place); part == messages {
			r.readMessages()
		} else {
			r.readValue()
		}
	}
	if s.Err() != nil {
		return nil
	}
	return r.Prompt()
}

type reader struct {
	*jsonscan.Scanner
	*Builder
}

func (r reader) readMessages() {
	if r.Next() != jsonscan.Array {
		r.readValue()
		return
	}
	for range r.Elements() {
		isMessage, start := r.Next() == jsonscan.Object, r.Mark()
		r.readValue()
		if isMessage && r.prompt.Key == "" {
			end := r.Mark()
			if r.Seek(start); r.isFromUser() {
				r.EndKey()
			}
			r.Seek(end)
		}
	}
}

// isFromUser also holds for Gemini's message with parts and no role.
func (r reader) isFromUser() (fromUser bool) {
	for name := range r.Fields() {
		switch string(name) {
		case "role":
			return r.Word() == "user"
		case "parts":
			fromUser = true
		}
	}
	return fromUser
}

var separator = []byte{0}

// readValue adds the strings and numbers in a value. It leaves out names, and the marks that
// a client adds, drops or spells otherwise from turn to turn, as when it wraps a text in a list of parts.
func (r reader) readValue() {
	add := r.Add
	r.Walk(func(name []byte) bool {
		switch string(name) {
		case "cache_control", "cachePoint", "type":
			r.Skip()
		default:
			if kind := r.Next(); kind == jsonscan.String || kind == jsonscan.Number {
				r.Text(add)
				add(separator)
			}
		}
		return true
	})
}
