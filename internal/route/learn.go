package route

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// Learns reports whether ids can be pinned to the attempt's backend.
func (a *Attempt) Learns() bool { return a.to != nobody }

// Issued reports whether the key is an id that was learned.
func (a *Attempt) Issued() bool { return a.flags.Has(pin.Learned) }

// untilEnd has something released when the attempt ends, or at once if it has. The caller holds mu.
func (a *Attempt) untilEnd(release func()) {
	if a.ended {
		release()
	} else {
		a.releases = append(a.releases, release)
	}
}

// CloseOnMove has an open stream closed when its key's pin leaves the attempt's backend.
func (a *Attempt) CloseOnMove(closeStream func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closeOnMove(a.use, closeStream)
}

func (a *Attempt) closeOnMove(use pin.Use, closeStream func()) {
	if use.Member == nobody || closeStream == nil || a.ended {
		return
	}
	on := a.to
	if a.isOn(use.Member) {
		on = use.Member
	}
	a.untilEnd(use.Stream(on, closeStream))
}

// Learn pins an id to the attempt's backend, and keeps the pin until the attempt ends. It reports whether the id is new.
// Without overrule, an id that is pinned to another backend stays there. closeStream is nil unless the attempt is a stream.
func (a *Attempt) Learn(id string, life time.Duration, overrule bool, closeStream func()) (isNew bool) {
	pins := a.Pool.Pins
	r := pin.Record{Digest: a.Pool.DigestOf(id), Member: a.to, From: pin.AnyMember, Life: life, Flags: pin.Learned | pin.Firm}
	known, _ := pins.Peek(r.Digest)
	var use pin.Use
	if known.Has(pin.Learned) && a.isOn(known.Member) {
		r.Member, r.From = known.Member, known.Member
		use, _ = pins.Swap(r)
	} else {
		if !overrule {
			// A shared store lets any learned id overrule a hashed key's pin, so it is asked first.
			r.From = a.Pool.pinOf(r.Digest).Member
			if r.From != nobody && !a.isOn(r.From) {
				return false
			}
		}
		use, _ = pins.SwapEverywhere(r, a.Pool.Pin.Hold)
		if !a.isOn(use.Member) {
			// Another request has pinned it meanwhile.
			use.Release()
			return false
		}
		isNew = true
		pins.Learned.Add(1)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.untilEnd(use.Release)
	a.closeOnMove(use, closeStream)
	return isNew
}

// Prolong gives a pin on the attempt's backend the life that the backend has just given its id.
// That makes it a learned pin, if it was a hashed key's.
func (a *Attempt) Prolong(id string, life time.Duration) {
	if life == 0 {
		return
	}
	pins, d := a.Pool.Pins, a.Pool.DigestOf(id)
	known, _ := pins.Peek(d)
	if a.isOn(known.Member) {
		use, _ := pins.Swap(pin.Record{Digest: d, Member: known.Member, From: known.Member, Life: life, Flags: pin.Learned})
		use.Release()
	}
}

// HasIssued reports whether an id was learned from one of the pool's backends, by this Caddy or by one that shares
// its store. The answer decides a request's key, so the store is given as long as it has for that key's pin.
func (p *Pool) HasIssued(id string) bool {
	return p.awaitPin(pin.DigestOf(p.ID, id), p.Pin.Hold).Has(pin.Learned)
}

// pinOf finds a key's pin, also in a shared store. The record has no member if there is none.
func (p *Pool) pinOf(d pin.Digest) pin.Record { return p.awaitPin(d, 0) }

// awaitPin is pinOf with a longer wait for a shared store.
func (p *Pool) awaitPin(d pin.Digest, hold time.Duration) pin.Record {
	known, _ := p.Pins.Peek(d)
	if known.Member != nobody {
		return known
	}
	stored, _, err := p.Pins.Ask(pin.Record{Digest: d}, hold)
	if err != nil {
		return known
	}
	return stored
}

// Retire marks an id as replaced or deleted.
func (a *Attempt) Retire(id string) { a.Pool.Pins.Retire(a.Pool.DigestOf(id)) }

// Renew counts the request as a use of another key that it carries, if that is pinned to the same backend.
func (a *Attempt) Renew(id string) {
	pins, d := a.Pool.Pins, a.Pool.DigestOf(id)
	known, _ := pins.Peek(d)
	if known.Member == nobody && a.fetched {
		// The user is new to this Caddy, and the one that knew this key may be gone.
		stored, _, err := pins.Ask(pin.Record{Digest: d}, 0)
		if err == nil && a.isOn(stored.Member) {
			pins.Accept(stored).Release()
			pins.Resend(d)
			known = stored
		}
	}
	if a.isOn(known.Member) {
		pins.Find(d)
		use, _ := pins.Open(d)
		use.Release()
	}
}
