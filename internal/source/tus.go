package source

import (
	"net/http"
	"regexp"
	"strings"
)

func tus(s Source, _ Options) protocol {
	prefix := regexp.QuoteMeta(s.Prefix)
	location := regexp.MustCompile(`^(?:.*?` + prefix + `|.*/)?([^/?#]+)`)
	creates := func(r *http.Request) bool {
		return r.Method == http.MethodPost && (strings.HasSuffix(r.URL.Path+"/", s.Prefix) || strings.HasSuffix(r.URL.Path, s.Prefix))
	}
	return protocol{
		places:        []place{{read: pathReader(regexp.MustCompile(prefix + `([^/]+)`))}},
		rules:         []Rule{{in: "header", name: "Location", pattern: location, sentAs: inQuery, when: creates}},
		endedByDelete: true,
	}
}
