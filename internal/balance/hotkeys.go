package balance

import (
	"cmp"
	"math/bits"
	"slices"
	"strings"
	"sync"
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
	// minBusySamples keeps the first few requests from looking busy.
	minBusySamples = 10

	// A key gains a point of heat in each round that finds hotInFlight of its requests
	// open, and loses two in any other. It is hot from fullHeat until it has none left.
	hotInFlight = 4
	fullHeat    = 8

	maxKeyText = 256
)

// HotKeys finds the keys that overflow first, in fixed memory. A count-min sketch with two
// rows tells which are busy: they carry over a tenth of one member's fair share of recent
// requests. The busiest are listed, and are hot if they also keep several requests in flight.
type HotKeys struct {
	// counters makes the sketch when the first request is counted.
	counters func() []atomic.Uint32
	members  uint32
	keepText bool
	listed   [64]atomic.Pointer[busyKey]

	_     [64]byte
	total atomic.Uint32
}

type busyKey struct {
	hash           uint64
	text           string
	inFlight, heat atomic.Int32
	hot            atomic.Bool
}

func (k *busyKey) isHot() bool { return k.hot.Load() }

// metTheCap makes the key hot at once if it had a part in filling its member, whose other users cannot wait for seconds.
func (k *busyKey) metTheCap() {
	if k.inFlight.Load() >= 2*hotInFlight {
		k.heat.Store(fullHeat)
		k.hot.Store(true)
	}
}

func (h *HotKeys) judge() {
	for i := range h.listed {
		k := h.listed[i].Load()
		if k == nil {
			continue
		}
		heat := max(k.heat.Load()-2, 0)
		if k.inFlight.Load() >= hotInFlight {
			heat = min(k.heat.Load()+1, fullHeat)
		}
		k.heat.Store(heat)
		k.hot.Store(heat == fullHeat || heat > 0 && k.isHot())
		if !h.isBusy(h.estimate(k.hash)) {
			h.listed[i].CompareAndSwap(k, nil)
		}
	}
}

// Busy describes a busy key.
type Busy struct {
	Hash uint64
	// Text is empty unless keys may be shown.
	Text string
	// Share estimates the key's part of recent requests.
	Share    float64
	InFlight int
	Hot      bool
}

// NewHotKeys sizes a sketch for a number of members.
func NewHotKeys(members int, keepText bool) *HotKeys {
	width := 1 << bits.Len(uint(max(members*countersPerMember, 256)-1))
	counters := sync.OnceValue(func() []atomic.Uint32 { return make([]atomic.Uint32, 2*width) })
	return &HotKeys{counters: counters, members: uint32(members), keepText: keepText}
}

// Resized returns a sketch for another pool that already knows this one's busy keys.
func (h *HotKeys) Resized(members int, keepText bool) *HotKeys {
	if members == int(h.members) && keepText == h.keepText {
		return h
	}
	next := NewHotKeys(members, keepText)
	total := min(h.total.Load(), next.members*samplesPerMember/2)
	next.total.Store(total)
	for _, busy := range h.List() {
		first, second := next.cells(busy.Hash)
		first.Add(uint32(busy.Share * float64(total)))
		second.Add(uint32(busy.Share * float64(total)))
	}
	for i := range h.listed {
		// A key's text must not outlive log_keys.
		if keepText == h.keepText {
			next.listed[i].Store(h.listed[i].Load())
		}
	}
	return next
}

func (h *HotKeys) cells(hash uint64) (first, second *atomic.Uint32) {
	counters := h.counters()
	width := uint64(len(counters) / 2)
	return &counters[hash&(width-1)], &counters[width+hash>>20&(width-1)]
}

func (h *HotKeys) estimate(hash uint64) uint32 {
	first, second := h.cells(hash)
	return min(first.Load(), second.Load())
}

func (h *HotKeys) isBusy(samples uint32) bool {
	return samples >= minBusySamples && uint64(samples)*10*uint64(h.members) > uint64(h.total.Load())
}

func (h *HotKeys) slots(hash uint64) [2]*atomic.Pointer[busyKey] {
	return [2]*atomic.Pointer[busyKey]{&h.listed[hash>>40%uint64(len(h.listed))], &h.listed[hash>>48%uint64(len(h.listed))]}
}

func (h *HotKeys) find(hash uint64) *busyKey {
	for _, slot := range h.slots(hash) {
		if k := slot.Load(); k != nil && k.hash == hash {
			return k
		}
	}
	return nil
}

// Count notes a request. dice is a random number.
func (h *HotKeys) Count(key ring.Key, dice uint64) {
	if dice%sampleEvery == 0 {
		h.sample(key, dice/sampleEvery)
	}
}

func (h *HotKeys) sample(key ring.Key, dice uint64) {
	first, second := h.cells(key.Hash())
	if h.isBusy(min(first.Add(1), second.Add(1))) {
		h.list(key.Hash(), key.Text())
	}
	if dice%totalStride != 0 {
		return
	}
	if total := h.total.Add(totalStride); total >= h.members*samplesPerMember && h.total.CompareAndSwap(total, total/2) {
		counters := h.counters()
		for i := range counters {
			if count := counters[i].Load(); count > 0 {
				counters[i].Store(count / 2)
			}
		}
	}
}

// list puts a busy key in whichever of its two slots holds the less busy one.
func (h *HotKeys) list(hash uint64, text string) {
	var best *atomic.Pointer[busyKey]
	// A newcomer must be clearly busier, or equals would push each other out before either is judged.
	least := h.estimate(hash) * 2 / 3
	for _, slot := range h.slots(hash) {
		var samples uint32
		if held := slot.Load(); held != nil && held.hash == hash {
			return
		} else if held != nil {
			samples = h.estimate(held.hash)
		}
		if samples < least {
			best, least = slot, samples
		}
	}
	if !h.keepText {
		text = ""
	}
	if best != nil {
		best.Store(&busyKey{hash: hash, text: Excerpt(text)})
	}
}

// List returns the busy keys, busiest first.
func (h *HotKeys) List() (busy []Busy) {
	for i := range h.listed {
		if k := h.listed[i].Load(); k != nil && h.isBusy(h.estimate(k.hash)) {
			samples := h.estimate(k.hash)
			busy = append(busy, Busy{k.hash, k.text, float64(samples) / float64(max(h.total.Load(), samples, 1)), int(k.inFlight.Load()), k.isHot()})
		}
	}
	slices.SortFunc(busy, func(a, b Busy) int { return cmp.Or(cmp.Compare(b.Share, a.Share), cmp.Compare(a.Hash, b.Hash)) })
	return slices.CompactFunc(busy, func(a, b Busy) bool { return a.Hash == b.Hash })
}

// Excerpt copies enough of a client's text to recognise it, so that keeping it holds little memory.
func Excerpt(text string) string {
	if len(text) > maxKeyText {
		return text[:maxKeyText] + "…"
	}
	return strings.Clone(text)
}
