package consistentring

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// searchedBytes is how much of an answer's body is looked at.
const searchedBytes = 4096

// answerReader learns from one answer as it passes, and changes nothing of it.
type answerReader struct {
	caddyhttp.ResponseWriterWrapper
	learner *learner
	request *http.Request

	// attempts has the selections of rings with pins that led to this answer. There are several if one ring is another's fallback.
	attempts []*attempt
	releases []func()

	begun, searching bool
	// start is the body so far, and length the whole body's, if that is known.
	start  []byte
	length int
}

func (a *answerReader) WriteHeader(status int) {
	if !a.begun && (status >= http.StatusOK || status == http.StatusSwitchingProtocols) {
		a.begin()
	}
	a.ResponseWriter.WriteHeader(status)
}

func (a *answerReader) Write(b []byte) (int, error) {
	if !a.begun {
		a.begin()
	}
	if a.searching {
		// One byte more shows whether a match at the limit is whole.
		a.start = append(a.start, b[:min(len(b), searchedBytes+1-len(a.start))]...)
		a.search(len(a.start) == a.length)
	}
	return a.ResponseWriter.Write(b)
}

// ReadFrom keeps the wrapper's own from going round Write.
func (a *answerReader) ReadFrom(r io.Reader) (int64, error) {
	if a.begun && !a.searching {
		return a.ResponseWriterWrapper.ReadFrom(r)
	}
	return io.Copy(struct{ io.Writer }{a}, r)
}

func (a *answerReader) begin() {
	a.begun = true
	latest, _ := caddyhttp.GetVar(a.request.Context(), attemptVar).(*attempt)
	for at := latest; at != nil && at.request == latest.request && at.selected == latest.selected; at = at.earlier {
		again := slices.ContainsFunc(a.attempts, func(later *attempt) bool { return later.policy == at.policy })
		if at.member != ring.None && at.picker.Pinned() && !again {
			a.attempts = append(a.attempts, at)
		}
	}
	header := a.Header()
	for _, at := range a.attempts {
		switch {
		case a.learner.Source != "body":
			a.readHeader(at, header)
		case key.Compressed(header):
			at.policy.revision.CountUnreadable()
		default:
			a.searching = true
			a.length, _ = strconv.Atoi(header.Get("Content-Length"))
		}
	}
}

func (a *answerReader) readHeader(at *attempt, header http.Header) {
	sources, mirrored := a.learner.sources, false
	if sources == nil {
		sources = at.policy.plainSources
	}
	for _, source := range sources {
		switch source.Source {
		case "cookie":
			a.readCookies(at, source.Name, header["Set-Cookie"])
		case "header":
			a.readField(at, header.Values(source.Name))
		default:
			continue
		}
		mirrored = true
	}
	if !mirrored {
		at.policy.revision.CountUnlearnable()
	}
}

func (a *answerReader) readField(at *attempt, lines []string) {
	for _, line := range lines {
		if a.learner.pattern == nil {
			a.learn(at, textproto.TrimString(line), 0)
		} else if match := a.learner.pattern.FindStringSubmatchIndex(line); match != nil && match[2] >= 0 {
			a.learn(at, line[match[2]:match[3]], line[max(match[2]-1, 0)])
		}
	}
}

// readCookies takes values as the cookie source will, where net/http would refuse some.
func (a *answerReader) readCookies(at *attempt, name string, lines []string) {
	deleted, renewed := false, false
	for _, line := range lines {
		pair, attributes, _ := strings.Cut(line, ";")
		value, named := key.CookieValue(pair, name)
		if !named {
			continue
		}
		if value == "" || expires(attributes) {
			deleted = true
		} else {
			renewed = renewed || value == at.key
			a.learn(at, value, 0)
		}
	}
	if deleted && !renewed && at.key != "" && at.key == key.Cookie(a.request, name) {
		at.picker.Forget(at.key)
	}
}

func expires(attributes string) bool {
	cookie, err := http.ParseSetCookie("a=b;" + attributes)
	return err == nil && (cookie.MaxAge < 0 || cookie.MaxAge == 0 && !cookie.Expires.IsZero() && cookie.Expires.Before(time.Now()))
}

// search learns the first match in the body, once no further byte can lengthen it.
func (a *answerReader) search(ended bool) {
	if !a.searching {
		return
	}
	a.searching = !ended && len(a.start) <= searchedBytes
	match := a.learner.pattern.FindSubmatchIndex(a.start)
	if match == nil || match[2] < 0 || match[3] > searchedBytes || !ended && !a.isWhole(match) {
		return
	}
	a.searching = false
	id := string(a.start[match[2]:match[3]])
	if strings.Contains(id, `\`) {
		// A client undoes JSON's escapes. Anything else stays as it is.
		_ = json.Unmarshal([]byte(`"`+id+`"`), &id)
	}
	for _, at := range a.attempts {
		a.learn(at, id, a.start[max(match[2]-1, 0)])
	}
}

// isWhole holds if the regexp has matched something after the id, if a line has ended since, or if it decided without looking to the end.
func (a *answerReader) isWhole(match []int) bool {
	if match[1] > match[3] || bytes.IndexByte(a.start[match[3]:], '\n') >= 0 {
		return true
	}
	rest := bytes.NewReader(a.start)
	a.learner.pattern.FindReaderIndex(rest)
	return rest.Len() > 0
}

func (a *answerReader) learn(at *attempt, id string, before byte) {
	for _, learned := range key.Keys(at.policy.plainSources, id, before) {
		if learned != at.key {
			a.releases = append(a.releases, at.picker.Learn(learned, int(at.member)))
		}
	}
}

// release lets the idle time of the learned pins begin.
func (a *answerReader) release() {
	for _, release := range a.releases {
		release()
	}
}
