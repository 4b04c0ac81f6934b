package source

import (
	"net/http"
	"slices"
	"testing"
)

// Read returns the key of a request to a ring that has learned no ids.
func (c *Chain) Read(r *http.Request) string { return c.Find(r, Given{}).Text }

func TestWhatOnlyLooksLikeAnIDLeavesAUserWithTheirCookie(t *testing.T) {
	issued := []string{"up1", "project/up2"}
	for _, c := range []struct{ source, request, want string }{
		{"tus /files/", "GET /projects/7/files/readme.txt", "user"},
		{"tus /files/", "POST /files/|Tus-Resumable: 1.0.0|Upload-Concat: partial", "user"},
		{"tus /files/", "GET /api/files/up1", "up1"},
		{"tus /files/", "GET /api/files/project/up2", "project/up2"},
		{"tus /files/", "GET /files/up1/thumbnail", "up1"},
		{"tus /files/", "GET /files/lapsed", "lapsed"},
		{"tus /files/", "HEAD /api/files/lapsed|Tus-Resumable: 1.0.0", "lapsed"},
		{"mcp", "GET /?sessionid=7", "user"},
		{"mcp", "POST /?sessionid=up1", "up1"},
	} {
		chain := chainOf(t, c.source+"|cookie sid", false)
		isIssued := func(id string) bool { return slices.Contains(issued, id) }
		if got := chain.Find(requestOf(c.request+"|Cookie: sid=user", ""), Given{Issuer: issuerFunc(isIssued)}).Text; got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
	if learned := newSite(t, "tus /files/").exchange("POST /projects/7/files/", "Location: /projects/7/files/readme.txt", ""); learned != nil {
		t.Errorf("a form's redirect teaches %q", learned)
	}
}

func TestOnlyThePartsOfOneClientShareAKey(t *testing.T) {
	chain := chainOf(t, "tus /files/", false)
	key := func(lines string) string { return chain.Read(requestOf("POST /files|"+lines, "")) }
	part := key("Upload-Concat: partial|Upload-Length: 1")
	if part == "" || key("Upload-Concat: partial|Upload-Length: 2") != part {
		t.Error("two parts have no common key")
	}
	if key("Upload-Concat: partial|User-Agent: other") == part {
		t.Error("two clients have one key")
	}
	for _, lines := range []string{"Upload-Length: 1", "Upload-Concat: final;", "Upload-Concat: final;%zz"} {
		if got := key(lines); got != "" {
			t.Errorf("%s has the key %q", lines, got)
		}
	}
}

type issuerFunc func(id string) bool

func (f issuerFunc) HasIssued(id string) bool { return f(id) }
