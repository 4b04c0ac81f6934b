package cookie

import (
	"crypto/sha256"
	"encoding/hex"
	"iter"
	"net/http"
	"slices"
	"strings"
	"time"
)

// pairs yields the name and the value of a request's cookies, but for those shorter than least. It spares the allocations of Request.Cookies.
func pairs(request http.Header, least int) iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for _, line := range request["Cookie"] {
			for pair := range strings.SplitSeq(line, ";") {
				if len(pair) >= least && !yield(split(pair)) {
					return
				}
			}
		}
	}
}

func split(pair string) (name, value string) {
	name, value, _ = strings.Cut(pair, "=")
	value = strings.TrimSpace(value)
	if strings.HasPrefix(value, `"`) {
		value = strings.Trim(value, `"`)
	}
	return strings.TrimSpace(name), value
}

// mostCookies is how many cookies of its own name, and of other names, a ring looks at.
const mostCookies = 8

// Read appends a request's cookies of this format under any name: first those of the ring's own, and among these the
// newest first. Of one that Caddy's own policy may have set, only the pool can tell whether it is. host is the Host header.
func (b *Browser) Read(found []Cookie, request http.Header, host string, now time.Time) []Cookie {
	own := 0
	for name, value := range pairs(request, cookieEnd) {
		mayBeCaddys := name == b.Name && len(value) == hex.EncodedLen(sha256.Size)
		if len(value) != cookieEnd && !mayBeCaddys {
			continue
		}
		isOwn := b.isOwn(name, host)
		if isOwn && own == mostCookies || !isOwn && len(found)-own == mostCookies {
			continue
		}
		c, hasFormat := b.Parse(value, now)
		if mayBeCaddys {
			c.Backend = value
		} else if !hasFormat {
			continue
		}
		c.Name, c.Own = name, isOwn
		at := slices.IndexFunc(found, func(other Cookie) bool { return c.Own && !other.Own || c.Own == other.Own && c.Date.After(other.Date) })
		if at < 0 {
			at = len(found)
		}
		found = slices.Insert(found, at, c)
		if isOwn {
			own++
		}
	}
	return found
}

// frontSuffix is for a Caddy whose backend sets a cookie of its name, as a second Caddy does.
const frontSuffix = "-front"

// InFront returns the name to use if the backend sets this one itself.
func (b *Browser) InFront(name string) string {
	if !b.DefaultName {
		return name
	}
	return name + frontSuffix
}

// OnPort returns the name to use if a Caddy on another port has the ring's. Browsers do not keep cookies apart by port.
func (b *Browser) OnPort(host string) string {
	port := host[strings.LastIndexAny(host, ":]")+1:]
	if !b.DefaultName || port == host || port == "" || strings.Trim(port, "0123456789") != "" {
		return b.Name
	}
	return b.Name + "-" + port
}

func (b *Browser) isOwn(name, host string) bool {
	if name == b.Name || !b.DefaultName || !strings.HasPrefix(name, b.Name) {
		return name == b.Name
	}
	for cut := true; cut; {
		name, cut = strings.CutSuffix(name, frontSuffix)
	}
	return name == b.Name || name == b.OnPort(host)
}

// Named returns the pairs that Remove would take out of a request.
func Named(request http.Header, name string) (found []string) {
	for other, value := range pairs(request, 0) {
		if other == name || other == recordPrefix+name {
			found = append(found, other+"="+value)
		}
	}
	return found
}

// Remove takes the cookies of a name out of a request, with their record of attributes, which it returns.
func Remove(request http.Header, name string) (record string) {
	lines := request["Cookie"][:0]
	for _, line := range request["Cookie"] {
		var kept strings.Builder
		for pair := range strings.SplitSeq(line, ";") {
			var other, value string
			if len(pair) > len(name) {
				other, value = split(pair)
			}
			recorded, isRecord := strings.CutPrefix(other, recordPrefix)
			switch {
			case isRecord && recorded == name:
				record += "&" + value
			case other == name:
			case kept.Len() == 0:
				kept.Grow(len(line))
				kept.WriteString(strings.TrimLeft(pair, " "))
			default:
				kept.WriteByte(';')
				kept.WriteString(pair)
			}
		}
		if kept.Len() > 0 {
			lines = append(lines, kept.String())
		}
	}
	if len(lines) == 0 {
		delete(request, "Cookie")
	} else if len(lines) < len(request["Cookie"]) {
		request["Cookie"] = lines
	}
	return record
}
