package source

import (
	"net/http"
	"net/textproto"
	"slices"
	"time"
)

// Learner is what there is to learn for one ring's sources.
type Learner struct {
	// plain has the sources in their plain spelling, and mirrored the rules that a bare ring_learn stands for.
	plain              []Source
	mirrored, sessions []*Rule
	// servesAnyway is set if a bare ring_learn is no mistake even with nothing to mirror.
	servesAnyway bool

	watch
	report func(Finding)
}

// NewLearner takes clean sources. report is told what seems right or wrong, from any goroutine.
func NewLearner(sources []Source, report func(Finding)) *Learner {
	r := &Learner{report: report}
	for i, source := range sources {
		plain := source.Plain()
		r.plain, r.servesAnyway = append(r.plain, plain), r.servesAnyway || source.IsSession() || source.InBody()
		if plain.Source == "cookie" || plain.Source == "header" {
			r.mirrored = append(r.mirrored, &Rule{in: plain.Source, name: plain.Name, source: i, sentAs: []Source{plain}})
		}
		if rules := sessionRules[source.Source]; rules != nil {
			for _, rule := range rules(source) {
				if rule.source = i; rule.sentAs == nil {
					rule.sentAs = []Source{source}
				}
				r.sessions = append(r.sessions, &rule)
			}
		}
	}
	return r
}

// RulesFor returns the rules of the ring's session sources that a request's answer is to be read by.
// If one of them reads the body, it asks the backend not to compress that.
func (r *Learner) RulesFor(request *http.Request) (rules []*Rule) {
	for _, rule := range r.sessions {
		if rule.when == nil || rule.when(request) {
			rules = append(rules, rule)
		}
	}
	if slices.ContainsFunc(rules, (*Rule).InBody) {
		request.Header.Set("Accept-Encoding", "identity")
	}
	return rules
}

// Pins is where ids go.
type Pins interface {
	// Learn reports whether the id is new. Without overrule, one that another backend has issued stays with that.
	Learn(id string, overrule bool) (isNew bool)
	Retire(id string)
}

// Response is one answer to a request that the ring has routed.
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
func (a *Response) ReadHeader(rule *Rule) {
	switch rule.in {
	case "":
		if len(a.mirrored) == 0 && !a.servesAnyway {
			a.report(NothingToLearn)
		}
		for _, mirrored := range a.mirrored {
			a.ReadHeader(mirrored)
		}
	case "cookie":
		a.readCookies(rule)
	case "header":
		a.readField(rule)
	}
}

// Unseen is for an answer that no ring_learn sees.
func (a *Response) Unseen() {
	for _, rule := range a.mirrored {
		ids := a.Header.Values(rule.name)
		carried := a.Sent.Get(rule.name)
		if rule.in == "cookie" {
			ids, _ = setCookies(a.Header, rule.name, time.Now())
			carried = Cookie(a.Sent, rule.name)
		}
		if len(ids) > 0 && carried == "" {
			a.report(NoLearner)
		}
	}
}

// RetireDeleted retires the request's key if the request has ended its session.
func (a *Response) RetireDeleted() {
	if a.Request.Method == http.MethodDelete && a.Status/100 == 2 && a.Key != "" && endedByDelete[a.plain[a.Source].Source] {
		a.Pins.Retire(a.Key)
	}
}

func (a *Response) readField(rule *Rule) {
	lines := a.Header.Values(rule.name)
	for _, line := range lines {
		if rule.pattern == nil {
			a.learn(rule, textproto.TrimString(line), 0)
		} else if match := rule.pattern.FindStringSubmatchIndex(line); match != nil && match[2] >= 0 {
			a.learn(rule, line[match[2]:match[3]], line[max(match[2]-1, 0)])
		}
	}
	if carried := a.Sent.Get(rule.name); rule.pattern == nil && carried != "" && len(lines) > 0 && !slices.Contains(lines, carried) {
		a.Pins.Retire(carried)
	}
}

// readCookies need not know whether a cookie with another Path or Domain is meant, since a retired id still routes.
func (a *Response) readCookies(rule *Rule) {
	ids, mentioned := setCookies(a.Header, rule.name, time.Now())
	for _, id := range ids {
		a.learn(rule, id, 0)
	}
	if carried := Cookie(a.Sent, rule.name); mentioned && carried != "" && !slices.Contains(ids, carried) {
		a.Pins.Retire(carried)
	}
}

// learn takes the byte before the id too, which shows whether it is part of a URL.
func (a *Response) learn(rule *Rule, id string, before byte) {
	sentAs := rule.sentAs
	if sentAs == nil {
		sentAs = a.plain
	}
	for _, learned := range Keys(sentAs, id, before) {
		if learned != a.Key && a.Pins.Learn(learned, !rule.quoted) {
			a.noteIssue(rule, learned)
		}
	}
}
