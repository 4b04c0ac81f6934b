package source

import (
	"net/http"
	"regexp"
	"strings"
)

func responses(_ Source, o Options) protocol {
	mayFollowUp := func(r *http.Request) bool { return strings.Contains(r.URL.Path, "/responses") }
	field := func(path ...string) place {
		return place{read: jsonReader(o.MaxBody, valueAt(path)), when: mayFollowUp, inBody: true}
	}
	creates := func(r *http.Request) bool {
		path := strings.TrimSuffix(r.URL.Path, "/")
		return r.Method == http.MethodPost && (strings.HasSuffix(path, "/responses") || strings.HasSuffix(path, "/conversations"))
	}
	return protocol{
		places: []place{
			{read: storedObject},
			field("previous_response_id"),
			field("conversation"),
			field("conversation", "id"),
		},
		rules: []Rule{{in: "body", find: fieldOf("id", "response"), when: creates}},
	}
}

var afterCollection = pathReader(regexp.MustCompile(`/(?:responses|conversations)/([^/]+)`))

// storedObject reads the id in a path, and passes over the operations that stand in an id's place.
func storedObject(r *http.Request) string {
	id := afterCollection(r)
	if id == "input_tokens" || id == "compact" {
		return ""
	}
	return id
}
