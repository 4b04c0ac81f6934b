package backend

import (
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
	// triedAt is when the first request for a page was sent during the present verdict, or 0.
	triedAt atomic.Int64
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
	if !isAsset && b.Has(FailsProbe) {
		b.suspicion.triedAt.CompareAndSwap(0, now.UnixNano())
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
	return isOverdue(&s.pageSent, now) || isOverdue(&s.assetSent, now)
}

func isOverdue(sent *atomic.Int64, now time.Time) bool {
	at := sent.Load()
	return at != 0 && now.UnixNano()-at >= int64(suspectAfter)
}
