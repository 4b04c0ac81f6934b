package balance

import (
	"cmp"
	"math/bits"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const (
	// One request in sampleEvery is counted, and the total is raised once in
	// totalStride samples, so that cores seldom write the same cache line.
	sampleEvery = 4
	totalStride = 8

	// All counts are halved when the total reaches samplesPerMember for each member.
	samplesPerMember  = 512
	countersPerMember = 64
	// minHotSamples keeps the first few requests from looking hot.
	minHotSamples = 10

	maxKeyText = 256
)

// HotKeys tells in fixed memory which keys carry over a tenth of one member's
// fair share of recent requests. It is a count-min sketch with two rows.
type HotKeys struct {
	counters []atomic.Uint32
	members  uint32
	keepText bool
	listed   [32]atomic.Pointer[Hot]

	_     [64]byte
	total atomic.Uint32
}

// Hot is a hot key.
type Hot struct {
	Hash uint64
	// Text is empty unless keys may be shown.
	Text string
	// Share estimates the key's part of recent requests.
	Share float64
}

// NewHotKeys sizes a sketch for a number of members.
func NewHotKeys(members int, keepText bool) *HotKeys {
	width := 1 << bits.Len(uint(max(members*countersPerMember, 256)-1))
	return &HotKeys{counters: make([]atomic.Uint32, 2*width), members: uint32(members), keepText: keepText}
}

// Resized returns a sketch for another pool that already knows this one's hot keys.
func (h *HotKeys) Resized(members int, keepText bool) *HotKeys {
	if members == int(h.members) && keepText == h.keepText {
		return h
	}
	next := NewHotKeys(members, keepText)
	total := min(h.total.Load(), next.members*samplesPerMember/2)
	next.total.Store(total)
	for _, hot := range h.List() {
		first, second := next.cells(hot.Hash)
		first.Add(uint32(hot.Share * float64(total)))
		second.Add(uint32(hot.Share * float64(total)))
		next.list(hot.Hash, hot.Text)
	}
	return next
}

func (h *HotKeys) cells(hash uint64) (first, second *atomic.Uint32) {
	width := uint64(len(h.counters) / 2)
	return &h.counters[hash&(width-1)], &h.counters[width+hash>>20&(width-1)]
}

func (h *HotKeys) estimate(hash uint64) uint32 {
	first, second := h.cells(hash)
	return min(first.Load(), second.Load())
}

func (h *HotKeys) isHot(samples uint32) bool {
	return samples >= minHotSamples && uint64(samples)*10*uint64(h.members) > uint64(h.total.Load())
}

// IsHot reports whether the key with this hash is hot.
func (h *HotKeys) IsHot(hash uint64) bool { return h.isHot(h.estimate(hash)) }

// Count notes a request. dice is a random number.
func (h *HotKeys) Count(key ring.Key, dice uint64) {
	if dice%sampleEvery == 0 {
		h.sample(key, dice/sampleEvery)
	}
}

func (h *HotKeys) sample(key ring.Key, dice uint64) {
	first, second := h.cells(key.Hash())
	if h.isHot(min(first.Add(1), second.Add(1))) {
		h.list(key.Hash(), key.Text())
	}
	if dice%totalStride != 0 {
		return
	}
	if total := h.total.Add(totalStride); total >= h.members*samplesPerMember && h.total.CompareAndSwap(total, total/2) {
		for i := range h.counters {
			if count := h.counters[i].Load(); count > 0 {
				h.counters[i].Store(count / 2)
			}
		}
	}
}

// list keeps a hot key for reports, in whichever of its two slots holds the cooler one.
func (h *HotKeys) list(hash uint64, text string) {
	var coolest *atomic.Pointer[Hot]
	least := h.estimate(hash)
	for _, shift := range [...]int{40, 48} {
		slot := &h.listed[hash>>shift%uint64(len(h.listed))]
		var samples uint32
		if held := slot.Load(); held != nil && held.Hash == hash {
			return
		} else if held != nil {
			samples = h.estimate(held.Hash)
		}
		if samples < least {
			coolest, least = slot, samples
		}
	}
	if !h.keepText {
		text = ""
	}
	if coolest != nil {
		coolest.Store(&Hot{Hash: hash, Text: Excerpt(text)})
	}
}

// List returns the hot keys, hottest first.
func (h *HotKeys) List() (hot []Hot) {
	for i := range h.listed {
		if held := h.listed[i].Load(); held != nil && h.IsHot(held.Hash) {
			samples := h.estimate(held.Hash)
			hot = append(hot, Hot{held.Hash, held.Text, float64(samples) / float64(max(h.total.Load(), samples, 1))})
		}
	}
	slices.SortFunc(hot, func(a, b Hot) int { return cmp.Or(cmp.Compare(b.Share, a.Share), cmp.Compare(a.Hash, b.Hash)) })
	return slices.Compact(hot)
}

// Excerpt copies enough of a client's text to recognise it, so that keeping it holds little memory.
func Excerpt(text string) string {
	if len(text) > maxKeyText {
		return text[:maxKeyText] + "…"
	}
	return strings.Clone(text)
}
