package consistentring

import (
	"errors"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/learn"
)

// session is what a ring with pins reads of a request besides its key.
type session struct {
	// sent is the header without the edits of header_up, for which Caddy gives the request a new map.
	sent   http.Header
	writer http.ResponseWriter
	// others has the further keys that the request carries, and rules says where its answer may have an id.
	others []string
	rules  []*learn.Rule

	// cookie has no id unless the ring has the browser source.
	cookie              affinity.Cookie
	lacksCookie, secure bool
}

// read finds the key of a request's first attempt. unread is the limit that kept its body from being searched.
func (a *attempt) read(w http.ResponseWriter) (unread error) {
	s, r := a.policy, a.request
	if s.learning == nil {
		a.key = s.keys.Find(r, "")
	} else {
		a.readSession(w)
	}
	body, unread := key.ReadAhead(r)
	// Caddy gives a proxy in handle_errors the request that ring_learn has, whose body would now lack its start.
	if body != nil && !s.buffersBodies {
		if f := frontOf(r.Context()); f != nil {
			f.request.Body = body
		}
	}
	return unread
}

// countKey comes after the routing, which ties the config to its ring.
func (a *attempt) countKey(unread error) {
	revision := a.policy.revision
	if errors.Is(unread, key.ErrNoMemory) {
		revision.Note(cluster.NoMemory)
	} else if unread != nil {
		revision.Note(cluster.TooDeep)
	}
	if a.key.Source != key.NoSource {
		revision.CountSource(a.key.Source)
	}
	if a.visit != nil && a.session != nil {
		a.visit.WithPins(a.noteKeys)
	}
}

func (a *attempt) readSession(w http.ResponseWriter) {
	s, r := a.policy, a.request
	found := &session{sent: r.Header, writer: w, rules: s.learning.RulesFor(r)}
	browser := s.revision.Browser()
	if browser != nil {
		found.cookie = browser.Read(r.Header, time.Now())
		// Caddy has set X-Forwarded-Proto by now, and has kept the client's only if that is a trusted proxy.
		found.secure = r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https"
	}
	a.session, a.key = found, s.keys.Find(r, found.cookie.ID)
	if found.lacksCookie = browser != nil && found.cookie.ID == ""; found.lacksCookie {
		found.cookie = affinity.Newcomer()
		if a.key.Source == key.NoSource {
			a.key.Text, a.key.Source = found.cookie.ID, s.keys.Browser
			return
		}
	}
	if a.key.Source != key.NoSource {
		found.others = s.keys.Others(r, a.key)
	}
}

func (a *attempt) basis() cluster.Basis {
	switch a.key.Source {
	case key.NoSource:
		return cluster.ByChance
	case a.policy.keys.Browser:
		return cluster.ByCookie
	case a.policy.keys.Prompt:
		return cluster.ByPrompt
	}
	return cluster.ByKey
}

// noteKeys renews the other keys of a request that has been routed, and tells learning what became of its own.
func (a *attempt) noteKeys(stay *affinity.Stay) {
	for _, other := range a.session.others {
		stay.Renew(other)
	}
	if stay.Issued {
		a.policy.learning.Returned(a.key.Text)
	} else if stay.Fresh {
		a.policy.learning.Unknown(a.request, a.session.sent, a.key.Source)
	}
}
