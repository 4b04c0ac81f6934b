package llm

import (
	"context"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// newJSONRequest returns a copy of the request that asks for a whole, plain answer. It is no load on the server.
func (r *request) newJSONRequest(ctx context.Context, upstream backend.Upstream) *proxy.Subrequest {
	subrequest := r.exchange.NewSubrequest(ctx, upstream, false)
	header := subrequest.Request.Header
	maps.DeleteFunc(header, func(field string, _ []string) bool { return isAboutContent(field) })
	header.Set("Accept", "application/json")
	header.Set("Accept-Encoding", "identity")
	return subrequest
}

// isAboutContent holds for the header fields that concern a request's own body or answer.
func isAboutContent(field string) bool {
	return strings.HasPrefix(field, "Content-") || strings.HasPrefix(field, "If-") ||
		slices.Contains([]string{"Accept", "Accept-Encoding", "Expect", "Range", "Upgrade", "Connection"}, field)
}

func setQuery(subrequest *proxy.Subrequest, query url.Values) {
	subrequest.HasOwnURI = true
	subrequest.Request.URL.RawQuery = query.Encode()
	subrequest.Request.RequestURI = subrequest.Request.URL.RequestURI()
}

// answer is a response that has been read. Its status is 0 if there was none, and its text nil if that was too long.
type answer struct {
	status int
	header http.Header
	text   []byte
}

func fetch(subrequest *proxy.Subrequest) answer {
	o := subrequest.Run()
	if o.Err != nil {
		return answer{}
	}
	defer o.Discard()
	text, err := io.ReadAll(io.LimitReader(o.Response.Body, catalog.MaxList+1))
	if err != nil {
		return answer{}
	}
	if len(text) > catalog.MaxList {
		text = nil
	}
	return answer{status: o.Status(), header: o.Response.Header, text: text}
}

// maxPages bounds the pages of one server's list.
const maxPages = 100

// fetchList fetches all pages of a list, and returns them as one answer. If a page fails, it returns that page's answer.
func fetchList(first *proxy.Subrequest) answer {
	a := fetch(first.Clone())
	pages := [][]byte{a.success()}
	size := len(a.text)
	var cursors []string
	for len(pages) < maxPages {
		cursor := catalog.NextPage(pages[len(pages)-1])
		// A server that ignores the cursor gives the same page again.
		if cursor == "" || slices.Contains(cursors, cursor) {
			break
		}
		cursors = append(cursors, cursor)
		next := first.Clone()
		query := next.Request.URL.Query()
		query.Set(catalog.AfterID, cursor)
		setQuery(next, query)
		page := fetch(next)
		size += len(page.text)
		if size > catalog.MaxList {
			page.text = nil
		}
		if page.success() == nil {
			return page
		}
		pages = append(pages, page.text)
	}
	if len(pages) > 1 {
		a.text = catalog.Merge(pages, nil)
	}
	return a
}

// success returns the text of a 200, or nil.
func (a answer) success() []byte {
	if a.status != http.StatusOK {
		return nil
	}
	return a.text
}

// mayPass reports whether the answer is an error that the server may not give the next time.
func (a answer) mayPass() bool {
	return a.status == http.StatusTooManyRequests || a.status >= http.StatusInternalServerError && a.status != http.StatusNotImplemented
}

// maxRefusal bounds the text of a refusal, which is kept for each asker.
const maxRefusal = 8 << 10

func (a answer) asRefusal() *catalog.Refusal {
	return &catalog.Refusal{Status: a.status, Header: a.header, Text: string(a.text[:min(len(a.text), maxRefusal)])}
}

// passOn returns a response with a server's status and header, and with a text that may differ from the server's.
func passOn(status int, header http.Header, text string) *http.Response {
	response := proxy.TextResponse(status, text)
	// The rest of the header stays, since browsers need what it says of CORS.
	response.Header = header.Clone()
	for _, field := range [...]string{"Content-Length", "Etag", "Last-Modified"} {
		response.Header.Del(field)
	}
	return response
}
