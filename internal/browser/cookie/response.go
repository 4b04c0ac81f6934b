package cookie

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

const (
	leastLife = 30 * 24 * time.Hour
	// Renewals is how often in the idle time a cookie is set again.
	Renewals = 8
	// Browsers do not send a cookie's attributes back, and a renewal must take none away. So
	// those that were taken from the app's cookies are recorded in a second one, whose name begins so.
	recordPrefix = "attrs_"
)

// attributes is what the cookie needs to reach Caddy whenever the app's own would.
type attributes struct {
	domain              string
	secure, partitioned bool
	// until is in Unix seconds.
	until int64
}

func parseRecord(text string) (a attributes) {
	fields, _ := url.ParseQuery(text)
	a.until, _ = strconv.ParseInt(fields.Get("until"), 10, 40)
	a.domain, a.secure, a.partitioned = cleanDomain(fields.Get("domain")), fields.Has("secure"), fields.Has("partitioned")
	return a
}

func (a attributes) record() string {
	var fields []string
	if a.domain != "" {
		fields = append(fields, "domain="+a.domain)
	}
	if a.secure {
		fields = append(fields, "secure")
	}
	if a.partitioned {
		fields = append(fields, "partitioned")
	}
	if a.until > 0 {
		fields = append(fields, "until="+strconv.FormatInt(a.until, 10))
	}
	return strings.Join(fields, "&")
}

func cleanDomain(text string) string {
	domain := strings.TrimPrefix(strings.ToLower(text), ".")
	if (&http.Cookie{Name: "ring", Domain: domain}).Valid() != nil {
		return ""
	}
	return domain
}

// Occasion is a response that gives a browser its cookie.
type Occasion struct {
	// Backend is the name of the backend that the cookie is to name.
	Name, ID, Backend string
	// Record is what Remove has found in the request.
	Record string
	// Host has no port.
	Host string
	// Secure is set if the browser is known to use HTTPS, and Framed if the page is in a frame on another site.
	Secure, Framed bool
	// Apps has the response's own Set-Cookie lines.
	Apps []string
}

// adopt takes on the attributes of one of the app's cookies, and returns the two that only some browsers accept.
func (a *attributes) adopt(line, host string, now time.Time) (secure, partitioned bool) {
	_, text, _ := strings.Cut(line, ";")
	for attribute := range strings.SplitSeq(text, ";") {
		name, value := split(strings.ToLower(attribute))
		switch name {
		case "secure":
			secure = true
		case "partitioned":
			partitioned = true
		case "domain":
			a.domain = wider(a.domain, cleanDomain(value), host)
		}
	}
	if life, _ := source.CookieLife(text, now); life > 0 {
		a.until = max(a.until, now.Add(life).Unix())
	}
	a.secure, a.partitioned = a.secure || secure, a.partitioned || partitioned
	return secure, partitioned
}

// wider prefers a domain that covers the host. Another may still be right, if a proxy in front has changed Host.
func wider(one, other, host string) string {
	covers := func(domain string) bool { return strings.HasSuffix("."+host, "."+domain) }
	switch {
	case one == "" || other == "":
		return one + other
	case covers(one) != covers(other) && covers(other), covers(one) == covers(other) && len(other) < len(one):
		return other
	}
	return one
}

// Lines returns the Set-Cookie lines for an occasion.
func (b *Browser) Lines(o Occasion, now time.Time) (lines []string) {
	a := parseRecord(o.Record)
	anyInsecure, anyUnpartitioned := false, o.Framed && !a.partitioned
	wasSecure := o.Secure || a.secure || strings.HasPrefix(o.Name, "__Secure-") || strings.HasPrefix(o.Name, "__Host-")
	a.partitioned = a.partitioned || o.Framed
	for _, line := range o.Apps {
		secure, partitioned := a.adopt(line, o.Host, now)
		anyInsecure, anyUnpartitioned = anyInsecure || !secure, anyUnpartitioned || !partitioned
	}
	life := max(leastLife, b.idle)
	if needed := time.Duration(min(a.until-now.Unix(), int64(source.MaxCookieLife/time.Second))) * time.Second; needed > life && b.Age == 0 && !b.Session {
		life = needed
	} else {
		a.until = 0
	}
	own := http.Cookie{Name: o.Name, Value: b.value(o.ID, o.Backend, now), Path: "/", HttpOnly: true}
	if !b.Session {
		own.MaxAge = int((cmp.Or(b.Age, life) + time.Second - 1) / time.Second)
	}
	domains := []string{""}
	if domain := cmp.Or(b.Domain, a.domain); domain != "" && !strings.HasPrefix(o.Name, "__Host-") {
		domains = append(domains, domain)
	}
	secure := wasSecure || a.secure || a.partitioned
	// What the next request shows by itself needs no record.
	a.secure = a.secure && !o.Secure
	set := func(c http.Cookie, record string) {
		for _, c.Domain = range domains {
			lines = append(lines, c.String())
			if record != "" {
				companion := c
				companion.Name, companion.Value = recordPrefix+c.Name, record
				lines = append(lines, companion.String())
			}
		}
	}
	if secure && !wasSecure && anyInsecure {
		// Over plain HTTP the browser will refuse the secure one. Over HTTPS that replaces this one.
		set(own, "")
	}
	if secure {
		own.Secure, own.SameSite = true, http.SameSiteNoneMode
	}
	if !a.partitioned || anyUnpartitioned {
		set(own, a.record())
	}
	if a.partitioned {
		own.Partitioned = true
		set(own, a.record())
	}
	return lines
}

// Due reports whether a cookie is to be set again.
func (b *Browser) Due(c Cookie, now time.Time) bool {
	return now.Sub(c.Date) >= min(b.idle, cmp.Or(b.Age, b.idle))/Renewals
}

// Sets reports whether one of some Set-Cookie lines is for a name.
func Sets(lines []string, name string) bool {
	return slices.ContainsFunc(lines, func(line string) bool { return strings.HasPrefix(line, name+"=") })
}
