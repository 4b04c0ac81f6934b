package source

import (
	"net/http"
	"slices"
	"strings"
	"time"
)

// sessionCookieLife is how long a cookie with no lifetime is taken to last. A browser keeps it until it is closed, and many apps never end its session.
const sessionCookieLife = 24 * time.Hour

// issuedID is an id as a response gives it.
type issuedID struct {
	text string
	// before is the byte before the id, which shows whether it is part of a URL.
	before byte
	// life is how long the client keeps the id, or 0 if the response does not say.
	life time.Duration
}

// setCookies returns the values that a response gives a cookie, as the cookie source will read them,
// where net/http would refuse some. mentioned is also set if the response only deletes it.
func setCookies(response http.Header, name string, now time.Time) (ids []issuedID, mentioned bool) {
	for _, line := range response["Set-Cookie"] {
		pair, attributes, _ := strings.Cut(line, ";")
		value, named := CookieValue(pair, name)
		if !named {
			continue
		}
		mentioned = true
		life, limited := CookieLife(attributes, now)
		if !limited {
			life = sessionCookieLife
		}
		if value != "" && life > 0 {
			ids = append(ids, issuedID{text: value, life: life})
		}
	}
	return ids, mentioned
}

// IssuesKey reports whether a response gives a cookie that is one of the sources another value than the request's key.
func (c *Chain) IssuesKey(response http.Header, key string) bool {
	if response["Set-Cookie"] == nil {
		return false
	}
	return slices.ContainsFunc(c.cookies, func(name string) bool {
		ids, _ := setCookies(response, name, time.Now())
		return len(ids) > 0 && ids[0].text != key
	})
}
