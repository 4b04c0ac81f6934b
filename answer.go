package consistentring

import (
	"errors"
	"io"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/learn"
)

// failed is called for an attempt that got no answer.
func (a *attempt) failed(err error, dial func() affinity.Dialer) {
	if a.stage = over; a.pin == affinity.Moved {
		a.pin = affinity.Kept
	}
	if a.request.Context().Err() != nil {
		// The client has gone, which says nothing about the backend.
		return
	}
	_, refused := errors.AsType[reverseproxy.DialError](err)
	a.visit.Failed(refused, dial)
	if a.policy.holdsWithoutRetries && a.outcome == balance.Pinned {
		a.policy.revision.Note(cluster.NoRetries)
	}
}

// answered is called with an answer that the client has yet to get any of.
func (a *attempt) answered(response *http.Response) {
	a.stage = answered
	upgraded, body := response.StatusCode == http.StatusSwitchingProtocols, response.Body
	if a.visit.Answered(response.StatusCode < http.StatusBadRequest) && !upgraded {
		response.Body = &firstByte{ReadCloser: response.Body, begun: a.visit.BodyBegun}
	}
	if a.policy.learning == nil {
		return
	}
	if a.stream {
		a.closeStream = func() { _ = body.Close() }
	}
	a.visit.WithPins(func(stay *affinity.Stay) {
		stay.Stream(a.closeStream)
		if a.session.cookie.ID != "" && (a.key.Source == a.policy.keys.Browser || a.session.lacksCookie) {
			stay.SetCookie(a.answerHeader(response), a.session.cookie, a.session.secure)
		}
	})

	answer := a.lesson(response.StatusCode, response.Header)
	read := func(rule *learn.Rule) {
		if answer.ReadHeader(rule); rule.InBody() && !upgraded {
			response.Body = answer.ReadBody(rule, response.Body, response.ContentLength)
		}
	}
	if response.StatusCode < http.StatusBadRequest {
		answer.RetireDeleted()
		for _, rule := range a.session.rules {
			read(rule)
		}
	}
	f := frontOf(a.request.Context())
	if f == nil {
		answer.Unseen()
		return
	}
	for _, l := range f.learners {
		// A body is read here, before encode can compress it. A header is read as the client gets it, unless ring_learn has returned, as for handle_errors.
		if l.rule.InBody() || l.returned {
			read(l.rule)
		}
	}
}

// answerHeader prefers the client's, which also goes out when handle_response replaces the answer.
func (a *attempt) answerHeader(response *http.Response) http.Header {
	if _, discarded := a.session.writer.(discardedResponse); a.session.writer == nil || discarded {
		return response.Header
	}
	return a.session.writer.Header()
}

func (a *attempt) lesson(status int, header http.Header) *learn.Answer {
	return &learn.Answer{Ring: a.policy.learning, Pins: attemptPins{a}, Request: a.request, Sent: a.session.sent, Key: a.key.Text, Source: a.key.Source, Status: status, Header: header}
}

// attemptPins pins ids to an attempt's member.
type attemptPins struct{ *attempt }

func (a attemptPins) Learn(id string, overrule bool) (isNew bool) {
	a.visit.WithPins(func(stay *affinity.Stay) { isNew = stay.Learn(id, overrule, a.closeStream) })
	return isNew
}

func (a attemptPins) Retire(id string) {
	a.visit.WithPins(func(stay *affinity.Stay) { stay.Retire(id) })
}

// signs turns what learning finds into what the ring warns of.
var signs = map[learn.Finding]cluster.Sign{
	learn.Working: cluster.KeysIssued, learn.Compressed: cluster.Unreadable, learn.NothingToLearn: cluster.NothingToLearn,
	learn.NoLearner: cluster.NoLearner, learn.NeverLearned: cluster.NeverLearned, learn.NeverReturned: cluster.NeverReturned,
}

// firstByte tells when a body begins, which for an LLM server is long after its header.
type firstByte struct {
	io.ReadCloser
	begun func()
}

func (f *firstByte) Read(p []byte) (int, error) {
	n, err := f.ReadCloser.Read(p)
	if n > 0 && f.begun != nil {
		f.begun()
		f.begun = nil
	}
	return n, err
}
