package backend

import (
	"strings"
	"sync/atomic"
	"time"
)

// Clients' requests only raise a suspicion against a backend, since any client can make its own requests fail.
// The ring's own probe then decides.

// suspectAfter is how long after a request a backend may go without beginning any response before it is probed.
const suspectAfter = 2 * time.Second

// suspicion is written by requests, and so takes no lock.
type suspicion struct {
	// These are when the oldest request was sent that no response has followed, in Unix nanoseconds, or 0.
	// A web server can serve an asset with the app behind it dead, so an asset's response clears only assetSent.
	pageSent, assetSent atomic.Int64
	// isRaised is set by any other sign, until a probe begins.
	isRaised atomic.Bool
	// host is the Host of its last 2xx response.
	host LastHost
}

// NoteRequest records that a request is sent to the backend now.
func (b *Backend) NoteRequest(isAsset bool, now time.Time) {
	sent := &b.suspicion.pageSent
	if isAsset {
		sent = &b.suspicion.assetSent
	}
	if sent.Load() == 0 {
		sent.Store(now.UnixNano())
	}
}

// NoteResponse records that the backend has begun a response. One that is good and no asset shows that its app works.
func (b *Backend) NoteResponse(isAsset, isGood bool) {
	if isAsset {
		clearTime(&b.suspicion.assetSent)
		return
	}
	b.suspicion.endSilence()
	if isGood && b.hasCase.Load() {
		b.acquitByResponse()
	}
}

func (s *suspicion) endSilence() {
	clearTime(&s.pageSent)
	clearTime(&s.assetSent)
}

// clearTime spares other cores a write to memory that they share, where it can.
func clearTime(t *atomic.Int64) {
	if t.Load() != 0 {
		t.Store(0)
	}
}

// Suspect asks for a probe of the backend.
func (b *Backend) Suspect() { b.suspicion.isRaised.Store(true) }

// IsSuspected reports whether the backend has given cause for a probe.
func (b *Backend) IsSuspected(now time.Time) bool {
	return b.suspicion.isRaised.Load() || b.suspicion.isSilent(now)
}

func (s *suspicion) isSilent(now time.Time) bool {
	isOverdue := func(sent int64) bool { return sent != 0 && now.UnixNano()-sent >= int64(suspectAfter) }
	return isOverdue(s.pageSent.Load()) || isOverdue(s.assetSent.Load())
}

// Host has the Host header with which the backend has last given a 2xx response.
func (b *Backend) Host() *LastHost { return &b.suspicion.host }

// LastHost remembers one Host header. Its zero value is ready for use.
type LastHost struct{ text atomic.Pointer[string] }

// maxHost is the length of the longest name in DNS, with a port.
const maxHost = 260

// Get returns the host, or "".
func (h *LastHost) Get() string {
	if text := h.text.Load(); text != nil {
		return *text
	}
	return ""
}

// Set writes only if the host has changed.
func (h *LastHost) Set(host string) {
	if host != h.Get() && len(host) <= maxHost {
		h.text.Store(new(strings.Clone(host)))
	}
}

// SetLike is Set, but shares the text with other if that has the same host.
func (h *LastHost) SetLike(host string, other *LastHost) {
	if text := other.text.Load(); text != nil && *text == host && host != h.Get() {
		h.text.Store(text)
		return
	}
	h.Set(host)
}
