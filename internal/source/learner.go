package source

import (
	"net/http"
	"net/textproto"
	"slices"
	"time"
)

// Learner is what there is to learn for one ring's sources.
type Learner struct {
	// plain has the sources in their plain spelling, and mirrored a rule for each cookie and header among them.
	plain              []Source
	mirrored, sessions []*Rule
	// endedByDelete has an entry for each source.
	endedByDelete []bool
	// servesAnyway is set if a bare ring_learn is no mistake even with nothing to mirror.
	servesAnyway bool

	watch
	report func(Finding)
}

// NewLearner takes clean sources. report is told what seems right or wrong, from any goroutine.
func NewLearner(sources []Source, report func(Finding)) *Learner {
	l := &Learner{report: report}
	for i, source := range sources {
		plain, protocol := source.Plain(), source.protocol(Options{})
		l.plain = append(l.plain, plain)
		l.endedByDelete = append(l.endedByDelete, protocol.endedByDelete)
		l.servesAnyway = l.servesAnyway || source.IsSession() || source.InBody()
		if plain.Source == "cookie" || plain.Source == "header" {
			rule := &Rule{in: plain.Source, name: plain.Name, source: i, yields: true, sentAs: []Source{plain}}
			if rule.in == "header" {
				rule.name = http.CanonicalHeaderKey(rule.name)
			}
			l.mirrored = append(l.mirrored, rule)
		}
		for _, rule := range protocol.rules {
			rule.source = i
			if rule.sentAs == nil {
				rule.sentAs = []Source{source}
			}
			l.sessions = append(l.sessions, &rule)
		}
	}
	return l
}

// RulesFor returns the rules of the ring's session sources that a request's response is to be read by.
// If one of them reads the body, it asks the backend not to compress that.
func (l *Learner) RulesFor(request *http.Request) (rules []*Rule) {
	for _, rule := range l.sessions {
		if rule.when == nil || rule.when(request) {
			rules = append(rules, rule)
		}
	}
	if slices.ContainsFunc(rules, (*Rule).InBody) {
		request.Header.Set("Accept-Encoding", "identity")
	}
	return rules
}

// HasOwnKey reports whether a response may have one of the ring's cookie and header keys. Most have none.
func (l *Learner) HasOwnKey(response http.Header) bool {
	return slices.ContainsFunc(l.mirrored, func(rule *Rule) bool {
		if rule.in == "cookie" {
			return response["Set-Cookie"] != nil
		}
		return response[rule.name] != nil
	})
}

// Pins is where ids go.
type Pins interface {
	// Learn reports whether the id is new. Without overrule, one that is pinned to another backend stays there.
	// life is how long the client keeps the id, or 0 if that is not known.
	Learn(id string, life time.Duration, overrule bool) (isNew bool)
	// Prolong is for the request's own key, which keeps its backend.
	Prolong(id string, life time.Duration)
	Retire(id string)
}

// Response is one response to a request that the ring has routed.
type Response struct {
	*Learner
	Pins    Pins
	Request *http.Request
	// Sent is the request's header before the proxy's edits.
	Sent http.Header
	// Key is the request's own, and Source the index of the source that gave it.
	Key    string
	Source int
	Status int
	Header http.Header
}

// ReadHeader applies a rule, unless that is one for the body.
func (r *Response) ReadHeader(rule *Rule) {
	switch rule.in {
	case "":
		if len(r.mirrored) == 0 && !r.servesAnyway {
			r.report(NothingToLearn)
		}
		for _, mirrored := range r.mirrored {
			written := *mirrored
			written.yields = false
			r.ReadHeader(&written)
		}
	case "cookie":
		r.readCookies(rule)
	case "header":
		r.readField(rule)
	}
}

// ReadOwnKeys learns the ring's cookie and header keys, except those that a written ring_learn reads.
// That one sees the header after later handlers have edited it, and so knows better what the client gets.
func (r *Response) ReadOwnKeys(written []*Rule) {
	for _, rule := range r.mirrored {
		if !slices.ContainsFunc(written, rule.isCoveredBy) {
			r.ReadHeader(rule)
		}
	}
}

// RetireDeleted retires the request's key if the request has ended its session.
func (r *Response) RetireDeleted() {
	if r.Request.Method == http.MethodDelete && r.Status/100 == 2 && r.Key != "" && r.endedByDelete[r.Source] {
		r.Pins.Retire(r.Key)
	}
}

func (r *Response) readField(rule *Rule) {
	lines := r.Header.Values(rule.name)
	for _, line := range lines {
		switch {
		case rule.extract != nil:
			r.learn(rule, issuedID{text: rule.extract(r.Request, line)})
		case rule.pattern != nil:
			match := rule.pattern.FindStringSubmatchIndex(line)
			if match != nil && match[2] >= 0 {
				r.learn(rule, issuedID{text: line[match[2]:match[3]], before: line[max(match[2]-1, 0)]})
			}
		default:
			r.learn(rule, issuedID{text: textproto.TrimString(line)})
		}
	}
	carried, isWholeLine := r.Sent.Get(rule.name), rule.extract == nil && rule.pattern == nil
	if isWholeLine && carried != "" && len(lines) > 0 && !slices.Contains(lines, carried) {
		r.Pins.Retire(carried)
	}
}

// readCookies need not know whether a cookie with another Path or Domain is meant, since a retired id still routes.
func (r *Response) readCookies(rule *Rule) {
	ids, mentioned := setCookies(r.Header, rule.name, time.Now())
	for _, id := range ids {
		r.learn(rule, id)
	}
	carried := Cookie(r.Sent, rule.name)
	kept := slices.ContainsFunc(ids, func(id issuedID) bool { return id.text == carried })
	if mentioned && carried != "" && !kept {
		r.Pins.Retire(carried)
	}
}

func (r *Response) learn(rule *Rule, id issuedID) {
	sentAs := rule.sentAs
	if sentAs == nil {
		sentAs = r.plain
	}
	for _, key := range keysFor(sentAs, id.text, id.before) {
		if key == r.Key {
			r.Pins.Prolong(key, id.life)
			continue
		}
		if r.Pins.Learn(key, id.life, !rule.yields) {
			r.noteIssue(rule, key)
		}
	}
}
