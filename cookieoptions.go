package consistentring

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// cookieOptions takes nil for a ring without pins.
func (s *Selection) cookieOptions(pins *keeper.Options, sources []source.Source) (o cookie.Options, err error) {
	for option, written := range map[string]bool{"cookie_domain": s.CookieDomain != "", "cookie_age": s.CookieAge != nil} {
		if written && (pins == nil || pins.Cookie == "") {
			return o, placement.Refuse(option, "is for the cookie of the browser source, which the ring does not have; add that, or remove %s", option)
		}
	}
	o.DefaultName = slices.ContainsFunc(sources, func(s source.Source) bool { return s.Source == "browser" && s.Name == "" })
	o.Domain = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s.CookieDomain)), ".")
	if (&http.Cookie{Name: "ring", Domain: o.Domain}).Valid() != nil {
		return o, placement.Refuse("cookie_domain", "%q is no domain; write one like example.com, with no scheme or port", s.CookieDomain)
	}
	o.Session = isWord(string(s.CookieAge), "session")
	if s.CookieAge == nil || o.Session {
		return o, nil
	}
	var age caddy.Duration
	if json.Unmarshal(s.CookieAge, &age) != nil || time.Duration(age) < time.Second {
		return o, placement.Refuse("cookie_age", "%s is not a duration of 1s or more; use one like 30d, or session", s.CookieAge)
	}
	o.Age = time.Duration(age)
	return o, nil
}
