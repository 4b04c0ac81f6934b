package source

import (
	"net/http"
	"slices"
	"strings"
)

// IsStream reports whether a request stays open without giving its backend work. By now
// Caddy has made an upgrade of an extended CONNECT. An offer of h2c comes with ordinary requests.
func IsStream(r *http.Request) bool {
	if upgrade := r.Header["Upgrade"]; len(upgrade) > 0 && !strings.EqualFold(upgrade[0], "h2c") {
		return true
	}
	return asksForEvents(r) || r.Method != http.MethodGet && isMCPListen(r)
}

func asksForEvents(r *http.Request) bool {
	return r.Method == http.MethodGet && slices.ContainsFunc(r.Header["Accept"], func(line string) bool {
		return len(line) >= len("text/event-stream") && strings.Contains(strings.ToLower(line), "text/event-stream")
	})
}
