package source

import (
	"net/http"
	"strings"
)

func signalR(Source, Options) protocol {
	negotiates := func(r *http.Request) bool { return strings.HasSuffix(strings.ToLower(r.URL.Path), "/negotiate") }
	// The first version of the protocol has no token.
	negotiatesFirstVersion := func(r *http.Request) bool {
		return negotiates(r) && strings.Trim(Query(r, "negotiateVersion"), "0") == ""
	}
	return protocol{
		places: []place{{read: queryReader("id")}},
		rules: []Rule{
			{in: "body", find: fieldOf("connectionToken", ""), when: negotiates},
			{in: "body", find: fieldOf("connectionId", ""), when: negotiatesFirstVersion},
		},
	}
}
