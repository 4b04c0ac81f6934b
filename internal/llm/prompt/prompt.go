// Package prompt sends an LLM request to the server that will begin its answer soonest.
package prompt

import (
	"iter"
	"strconv"

	"github.com/cespare/xxhash/v2"
)

// Blocks double in size up to blockSize, so that a short chat has some too.
const firstBlock, blockSize = 64, 2048

// Prompt is what the rule needs of a request.
type Prompt struct {
	// Key stands for the prompt up to the end of its first user message, or for all of a plain one.
	Key  string
	Size int
	// blocks has a hash of the prompt up to the end of each whole block.
	blocks []uint64
	// key is the hash that Key spells, of keySize bytes.
	key     uint64
	keySize int
	// opening is a hash of the messages alone, up to the same place. It is known even if the body is cut.
	opening uint64
	// cut is set if the body could not be read to its end.
	cut bool
	// tail is the last text of a prompt with no user message, in which the end of an earlier turn is looked for.
	tail []byte
}

// tailSize is the most that a plain prompt can grow by in one turn and still be known by its exact start.
const tailSize = 16 << 10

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
func (p *Prompt) Footprint() int { return 8*cap(p.blocks) + cap(p.tail) }

// Builder makes a Prompt of a text.
type Builder struct {
	prompt Prompt
	hash   xxhash.Digest
	// pending has what is added and not hashed yet, since the many short pieces of JSON text are slow to hash one by one.
	pending []byte
	// opening is nil outside the first messages. keepsTail is set for a plain prompt.
	opening   *xxhash.Digest
	keepsTail bool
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
	p := &b.prompt
	if b.opening != nil {
		_, _ = b.opening.Write(text)
	}
	if b.keepsTail {
		if len(p.tail) > 2*tailSize {
			p.tail = p.tail[:copy(p.tail, p.tail[len(p.tail)-tailSize:])]
		}
		if len(text) > tailSize {
			p.tail = p.tail[:0]
		}
		p.tail = append(p.tail, text[max(len(text)-tailSize, 0):]...)
	}
	for len(text) > 0 {
		end := blockEnd(len(p.blocks) + 1)
		n, _ := b.hash.Write(text[:min(len(text), end-p.Size)])
		text, p.Size = text[n:], p.Size+n
		if p.Size == end {
			p.blocks = append(p.blocks, b.hash.Sum64())
		}
	}
}

// EndKey makes the text so far the key, unless there is one.
func (b *Builder) EndKey() {
	b.flush()
	p := &b.prompt
	if p.Key != "" {
		return
	}
	p.key, p.keySize = b.hash.Sum64(), p.Size
	p.Key = strconv.FormatUint(p.key, 16)
	if b.opening != nil {
		// Its complement, since it equals the key if the body has nothing but messages.
		p.opening, b.opening = ^b.opening.Sum64(), nil
	}
}

// Prompt returns the result.
func (b *Builder) Prompt() *Prompt {
	b.EndKey()
	return new(b.prompt)
}

// endsAfter yields a hash of a plain prompt for every few bytes of the block that follows so many, with the length up to there.
func (p *Prompt) endsAfter(blocks int) iter.Seq2[uint64, int] {
	const step, prime = 4, 1099511628211
	return func(yield func(uint64, int) bool) {
		offset, hash := p.Size-len(p.tail), uint64(prime)
		if blockEnd(blocks) < offset {
			return
		}
		if blocks > 0 {
			hash = ^p.blocks[blocks-1]
		}
		// The last byte is a separator, which a later turn does not have there.
		for at := blockEnd(blocks); at < min(blockEnd(blocks+1), p.Size); at++ {
			if at%step == 0 && at > 0 && !yield(hash, at) {
				return
			}
			hash = (hash ^ uint64(p.tail[at-offset])) * prime
		}
	}
}

// keyMark stands for the key in a server's memory. It differs from the hash of a block that ends where the key does.
func (p *Prompt) keyMark() uint64 { return p.key ^ 1 }

// marks returns the hashes by which a later turn knows this prompt as its own.
func (p *Prompt) marks() []uint64 {
	marks := []uint64{p.keyMark(), p.opening}
	if p.tail == nil {
		return marks
	}
	blocks := len(p.blocks)
	if blockEnd(blocks) == p.Size {
		blocks--
	}
	// A plain prompt is known by the last of its ends, in place of its opening.
	for hash := range p.endsAfter(blocks) {
		marks[1] = hash
	}
	return marks
}
