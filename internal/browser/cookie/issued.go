package cookie

import (
	"hash/maphash"
	"net/http"
	"strings"
	"sync/atomic"
)

// issued has hashes of the app cookies that newcomers have lately got beside ours, for all rings.
// A hash with its last bit set stands for a cookie that several have got, and that so tells no client from another.
var (
	issued [4096]atomic.Uint64
	seed   = maphash.MakeSeed()
)

func (b *Browser) slotOf(name, value string) (slot *atomic.Uint64, hash uint64) {
	hash = maphash.Comparable(seed, [...]string{b.Name, name, value})
	return &issued[hash>>1%uint64(len(issued))], hash &^ 1
}

// NoteIssued takes the Set-Cookie lines that a newcomer gets from the app.
func (b *Browser) NoteIssued(lines []string) {
	for _, line := range lines {
		pair, _, _ := strings.Cut(line, ";")
		slot, hash := b.slotOf(split(pair))
		if slot.Load()&^1 == hash {
			hash |= 1
		}
		slot.Store(hash)
	}
}

// WasLeftOut reports whether a request without our cookie has one of the app's that was set beside it.
func (b *Browser) WasLeftOut(request http.Header) bool {
	for name, value := range pairs(request, 0) {
		if slot, hash := b.slotOf(name, value); slot.CompareAndSwap(hash, hash|1) {
			return true
		}
	}
	return false
}
