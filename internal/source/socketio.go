package source

import (
	"net/http"
	"regexp"
)

// In JSONP the handshake is inside a string, with a backslash before each quote.
var engineIOHandshake = regexp.MustCompile(`"sid\\?"\s*:\s*\\?"([^"]+?)\\?"`)

func socketIO(Source, Options) protocol {
	isEngineIO := func(r *http.Request) bool { return Query(r, "EIO") != "" }
	isHandshake := func(r *http.Request) bool { return isEngineIO(r) && Query(r, "sid") == "" }
	return protocol{
		places: []place{{read: queryReader("sid"), when: isEngineIO}},
		rules:  []Rule{{in: "body", pattern: engineIOHandshake, when: isHandshake}},
	}
}
