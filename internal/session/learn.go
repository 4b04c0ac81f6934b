package session

import (
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// renewKeys counts the request as a use of the other keys that it carries, and tells the learner what became of its own.
func (r *Request) renewKeys(v *Visit) {
	e := r.Exchange
	if r.renewedKeys || e.Keyless || v.To() == Nobody {
		return
	}
	r.renewedKeys = true
	for _, other := range e.Ring.Keys.Others(e.HTTP, source.Found{Text: e.KeyText(), Source: e.KeySource}) {
		v.renew(other)
	}
	if v.isFresh {
		r.feature.learner.Unknown(e.HTTP, e.Header, e.KeySource)
	} else if v.flags.Has(pin.Learned) {
		r.feature.learner.Returned(e.KeyText())
	}
}

// renew keeps another key's pin alive, if that is to the same backend.
func (v *Visit) renew(id string) {
	p := Of(v.Pool)
	pins, d := p.Sessions.Pins, p.DigestOf(id)
	known, _ := pins.Peek(d)
	if known.Member == Nobody && v.fetched {
		// The user is new to this Caddy, and the one that knew this key may be gone.
		stored, _, err := pins.Ask(pin.Record{Digest: d}, 0)
		if err == nil && v.IsOn(stored.Member) {
			pins.Accept(stored).Release()
			pins.Resend(d)
			known = stored
		}
	}
	if v.IsOn(known.Member) {
		pins.Find(d)
		use, _ := pins.Open(d)
		use.Release()
	}
}

// Observe implements proxy.Observer. It ties a stream to its key's pin, and learns the ids in the response.
func (r *Request) Observe(response *http.Response) {
	v := r.VisitOf(r.Exchange.Try)
	if v.To() == Nobody {
		return
	}
	r.renewKeys(v)
	if r.Exchange.Stream && !v.IsDetour {
		v.mu.Lock()
		forget := v.closeOnMove(v.Pin)
		v.mu.Unlock()
		v.OnEnd(forget)
	}
	if r.Exchange.HasOwnResponse() {
		r.learnFrom(v, response)
	}
}

// closeOnMove has the request, if it is a stream, closed when a pin leaves the try's backend. forget undoes that.
func (v *Visit) closeOnMove(use pin.Use) (forget func()) {
	e := v.request.Exchange
	if use.Member == Nobody || !e.Stream {
		return func() {}
	}
	on := v.To()
	if v.IsOn(use.Member) {
		on = use.Member
	}
	f := Of(v.Pool).Sessions
	if f.MoveOnPageLoad {
		// The user's other pages keep their sockets.
		return use.Stream(on, f.Pins.Party, func() {})
	}
	return use.Stream(on, f.Pins.Party, e.CloseStream)
}

func (r *Request) learnFrom(v *Visit, response *http.Response) {
	handlers := learnHandlersOf(v.Context)
	mayHaveID := handlers != nil || r.rules != nil || r.feature.learner.HasOwnKey(response.Header)
	if !mayHaveID && r.Exchange.HTTP.Method != http.MethodDelete {
		return
	}
	ids := r.idsIn(v, response.StatusCode, response.Header)
	read := func(rule *source.Rule) {
		ids.ReadHeader(rule)
		if rule.InBody() && response.StatusCode != http.StatusSwitchingProtocols {
			response.Body = ids.ReadBody(rule, response.Body, response.ContentLength)
		}
	}
	if response.StatusCode < http.StatusBadRequest {
		ids.RetireDeleted()
		for _, rule := range r.rules {
			read(rule)
		}
	}
	var written []*source.Rule
	for _, handler := range handlers.all() {
		written = append(written, handler.rule)
		// A body is read here, before encode can compress it. A header is read as the
		// client gets it, unless ring_learn has returned, as for handle_errors.
		if handler.rule.InBody() || handler.returned {
			read(handler.rule)
		}
	}
	ids.ReadOwnKeys(written)
}

func (r *Request) idsIn(v *Visit, status int, header http.Header) *source.Response {
	e := r.Exchange
	return &source.Response{
		Learner: r.feature.learner,
		Pins:    v,
		Request: e.HTTP,
		Sent:    e.Header,
		Key:     e.KeyText(),
		Source:  e.KeySource,
		Status:  status,
		Header:  header,
	}
}

// Learn pins an id to the try's backend, and holds that pin until the try ends. It reports whether the id is new.
// Without overrule, an id that is pinned to another backend stays there.
func (v *Visit) Learn(id string, life time.Duration, overrule bool) (isNew bool) {
	p := Of(v.Pool)
	pins := p.Sessions.Pins
	record := pin.Record{Digest: p.DigestOf(id), Member: v.To(), From: pin.AnyMember, Life: life, Flags: pin.Learned | pin.Firm}
	if known, _ := pins.Peek(record.Digest); known.Has(pin.Learned) && v.IsOn(known.Member) {
		record.Member = known.Member
		record.From = known.Member
		use, _ := pins.Swap(record)
		v.holdUntilEnd(use)
		return false
	}
	if !overrule {
		// A shared store lets any learned id overrule a hashed key's pin, so it is asked first.
		record.From = p.FindPin(record.Digest, 0).Member
		if record.From != Nobody && !v.IsOn(record.From) {
			return false
		}
	}
	use, _ := pins.SwapEverywhere(record, p.Sessions.Hold)
	if !v.IsOn(use.Member) {
		// Another request has pinned it meanwhile.
		use.Release()
		return false
	}
	pins.Learned.Add(1)
	v.holdUntilEnd(use)
	return true
}

func (v *Visit) holdUntilEnd(use pin.Use) {
	forget := v.closeOnMove(use)
	v.OnEnd(func() {
		forget()
		use.Release()
	})
}

// Prolong gives a pin on the try's backend the life that the backend has just given its id.
// That makes it a learned pin, if it was a hashed key's.
func (v *Visit) Prolong(id string, life time.Duration) {
	if life == 0 {
		return
	}
	p := Of(v.Pool)
	d := p.DigestOf(id)
	known, _ := p.Sessions.Pins.Peek(d)
	if v.IsOn(known.Member) {
		use, _ := p.Sessions.Pins.Swap(pin.Record{Digest: d, Member: known.Member, From: known.Member, Life: life, Flags: pin.Learned})
		use.Release()
	}
}

// Retire marks an id as replaced or deleted.
func (v *Visit) Retire(id string) {
	p := Of(v.Pool)
	p.Sessions.Pins.Retire(p.DigestOf(id))
}
