package consistentring

import (
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// findKey reads the request's key. browserID is the id in its browser cookie, or "".
func (e *exchange) findKey(offered reverseproxy.UpstreamPool, browserID string) {
	e.key = e.policy.keys.Find(e.request, browserID, func(id string) bool { return e.isIssued(offered, id) })
}

// isIssued reports whether a backend of the request's pool has issued an id.
func (e *exchange) isIssued(offered reverseproxy.UpstreamPool, id string) bool {
	view := e.policy.view(&offered, e.request)
	if view == nil {
		return false
	}
	defer view.Release()
	return view.HasIssued(id)
}

// noteKeys counts the key's source, renews the request's other keys, and tells the learner what became of its own.
func (e *exchange) noteKeys() {
	s := e.policy
	if e.key.Source == source.NoSource {
		return
	}
	s.revision.CountSource(e.key.Source)
	if !e.Learns() {
		return
	}
	for _, other := range s.keys.Others(e.request, e.key) {
		e.Renew(other)
	}
	if e.Fresh {
		s.learner.Unknown(e.request, e.header, e.key.Source)
	} else if e.Issued() {
		s.learner.Returned(e.key.Text)
	}
}

// learnFrom is called with a response that the client has yet to get any of.
func (e *exchange) learnFrom(response *http.Response) {
	learners := learnersOf(e.Context)
	if learners == nil && e.rules == nil && e.request.Method != http.MethodDelete && !e.policy.learner.HasOwnKey(response.Header) {
		return
	}
	ids := e.idsIn(response.StatusCode, response.Header)
	read := func(rule *source.Rule) {
		ids.ReadHeader(rule)
		if rule.InBody() && response.StatusCode != http.StatusSwitchingProtocols {
			response.Body = ids.ReadBody(rule, response.Body, response.ContentLength)
		}
	}
	if response.StatusCode < http.StatusBadRequest {
		ids.RetireDeleted()
		for _, rule := range e.rules {
			read(rule)
		}
	}
	var written []*source.Rule
	for _, l := range learners.all() {
		written = append(written, l.rule)
		// A body is read here, before encode can compress it. A header is read as the
		// client gets it, unless ring_learn has returned, as for handle_errors.
		if l.rule.InBody() || l.returned {
			read(l.rule)
		}
	}
	ids.ReadOwnKeys(written)
}

func (e *exchange) idsIn(status int, header http.Header) *source.Response {
	return &source.Response{
		Learner: e.policy.learner, Pins: exchangePins{e}, Request: e.request, Sent: e.header,
		Key: e.key.Text, Source: e.key.Source, Status: status, Header: header,
	}
}

// exchangePins pins ids to an exchange's backend.
type exchangePins struct{ *exchange }

func (e exchangePins) Learn(id string, life time.Duration, overrule bool) (isNew bool) {
	return e.Attempt.Learn(id, life, overrule, e.streamCloser())
}

// warningsOfLearning turns what learning finds into what the ring warns of.
var warningsOfLearning = map[source.Finding]cluster.Sign{
	source.Working: cluster.KeysIssued, source.CompressedBody: cluster.Unreadable, source.NothingToLearn: cluster.NothingToLearn,
	source.NeverLearned: cluster.NeverLearned, source.NeverReturned: cluster.NeverReturned,
}
