package source

import "net/http"

// protocol is all that a session source knows.
type protocol struct {
	// places lists where clients send the id, in order.
	places []place
	// rules lists where backends issue it.
	rules []Rule
	// endedByDelete is set if a successful DELETE retires the id.
	endedByDelete bool
}

// protocols has the session sources. Each has a file of its own.
var protocols = map[string]func(Source, Options) protocol{
	// The policy itself reads and sets the cookie of this one.
	"browser":   func(Source, Options) protocol { return protocol{places: []place{{}}} },
	"socketio":  socketIO,
	"signalr":   signalR,
	"mcp":       mcp,
	"tus":       tus,
	"responses": responses,
}

// IsSession reports whether the source knows how backends issue its ids, and so implies pins.
func (s Source) IsSession() bool { return protocols[s.Source] != nil }

// protocol gives any other source its one place.
func (s Source) protocol(o Options) protocol {
	if s.IsSession() {
		return protocols[s.Source](s, o)
	}
	return protocol{places: []place{{read: s.reader(o), inBody: s.InBody()}}}
}

// place is one part of a request that may have a key.
type place struct {
	// read is nil for browser and prompt.
	read reader
	// when is nil for a place that every request has.
	when   func(*http.Request) bool
	inBody bool
	// ambiguous is set if the site's other requests may have something else there, as a page may have ?id=7.
	// Such a key counts if a backend has issued it, or else only if the request has no other.
	ambiguous bool
}

func (p *place) keyOf(r *http.Request) string {
	if p.when != nil && !p.when(r) {
		return ""
	}
	return p.read(r)
}
