package main

import (
	"container/list"
	"slices"
	"time"
)

// The model of an LLM server. No GPU was measured.
const (
	gpus, gpuSlots           = 8, 32
	blockTokens, tokenBytes  = 512, 4
	cacheBlocks              = 1_000_000 / blockTokens
	readToken, generateToken = time.Second / 10_000, 25 * time.Millisecond
)

// blockCache drops the blocks that were used longest ago.
type blockCache struct {
	size   int
	order  list.List
	places map[int]*list.Element
}

// cachedTokens changes nothing.
func (c *blockCache) cachedTokens(r *llmRequest) int {
	blocks := 0
	for blocks < len(r.Blocks) && c.places[r.Blocks[blocks]] != nil {
		blocks++
	}
	return min(blocks*blockTokens, r.Input)
}

// use keeps a prompt's start longer than its end, which is of no use without it.
func (c *blockCache) use(r *llmRequest) (cachedTokens int) {
	cachedTokens = c.cachedTokens(r)
	if c.places == nil {
		c.places = map[int]*list.Element{}
	}
	for _, block := range slices.Backward(r.Blocks) {
		if place := c.places[block]; place != nil {
			c.order.MoveToFront(place)
		} else {
			c.places[block] = c.order.PushFront(block)
		}
	}
	for len(c.places) > c.size {
		delete(c.places, c.order.Remove(c.order.Back()).(int))
	}
	return cachedTokens
}

// gpu reads one prompt at a time, in order, and writes the answers of all its slots at once.
type gpu struct {
	cache        blockCache
	readingUntil time.Duration
	slotFreeAt   [gpuSlots]time.Duration
}

func newGPUs() (all []*gpu) {
	for range gpus {
		all = append(all, &gpu{cache: blockCache{size: cacheBlocks}})
	}
	return all
}

// admit returns when a request's first token and its last are written.
func (g *gpu) admit(r *llmRequest, now time.Duration) (first, last time.Duration, cachedTokens int) {
	slot := slices.Index(g.slotFreeAt[:], slices.Min(g.slotFreeAt[:]))
	cachedTokens = g.cache.use(r)
	first = max(now, g.readingUntil, g.slotFreeAt[slot]) + time.Duration(r.Input-cachedTokens)*readToken
	g.readingUntil, g.slotFreeAt[slot] = first, first+time.Duration(r.Output)*generateToken
	return first, g.slotFreeAt[slot], cachedTokens
}
