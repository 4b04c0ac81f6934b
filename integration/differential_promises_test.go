package integration

import (
	"maps"
	"strconv"
	"strings"
)

// sharedPromises allow the differences that are not tied to one scenario: a newcomer's cookie (see withCookie),
// the placeholders after a retry (see ranOn), the questions that a prompt ring asks (see isInquiry),
// and probes (see answerProbe).
var sharedPromises = []promise{
	cookieForNewcomers,
	{"sessions.md", "A response that gets the cookie is marked `private`."},
	{"sessions.md", "A new user gets no cookie with a server error, unless the app sets one."},
	{"failures.md", "`{rp.retries}` counts the ring's own retries too"},
	{"failures.md", "The `{rp.upstream.*}` placeholders describe the last try."},
	{"llm.md", "Caddy asks each server for `/v1/models`"},
	{"llm.md", "Caddy knows how many prompts a `llama-server` runs at once from its `/props`."},
	{"failures.md", "Caddy suspects a backend when it gives a 5xx or loses a connection"},
	{"failures.md", "The probe is `HEAD /?ring-probe=RANDOM`"},
	{"failures.md", "and counts for nothing in Caddy's passive checks."},
	{"failures.md", "A probe takes nothing from a client's request but a `Host`"},
	{"failures.md", "the same probe goes to up to three other backends"},
}

// The sentences about the cookie.
var (
	cookieForNewcomers = promise{"sessions.md",
		"`browser` gives each new user a cookie that holds a random id, the backend and a time."}
	cookieBesideApps = promise{"sessions.md", "When the app sets a cookie, this one is set too"}
	noCookieIfShared = promise{"sessions.md", "A response that shared caches may store gets no cookie"}
)

// The sentences about failures.
var (
	refusedGoesOn = promise{"failures.md",
		"| The backend refused the request | It goes to another backend, whatever its method."}
	pinnedWaitsFirst  = promise{"failures.md", "A pinned user waits for their own backend first."}
	pinnedGetRepeats  = promise{"failures.md", "A pinned user's GET goes once more to its own backend."}
	cutGetGoesOn      = promise{"failures.md", "A new user's GET, or one with no key, goes to one other backend."}
	unservedGetGoesOn = promise{"failures.md",
		"| A new user's GET, or one with no key, got 502, 503 or 504 | It goes to one other backend. |"}
	cutCallGoesOn = promise{"failures.md",
		"| An [LLM call](llm.md) got no response | It goes to one other server, or once more to the same one if there is no other. |"}
	unservedCallGoesOn = promise{"failures.md",
		"| An LLM call got 429, 502, 503 or 504 | It goes to three servers at most. |"}
	headersWait     = promise{"llm.md", "So that a stream can be sent again, its headers wait for its first byte."}
	retryGoesToNext = promise{"failures.md", "A retry goes to the key's next backend."}
	grpcUnavailable = promise{"failures.md", "got a `grpc-status` in the head of its response | 503 for the code 14"}
)

// The sentences about a backend that fails its probes.
var (
	keysLeaveFailing  = promise{"failures.md", "| Gives the probe 5xx twice in a row | failing | Go to the next backend. |"}
	usersLeaveFailing = promise{"failures.md", "When it has failed its probes for `hold`, and fails this user's request too."}
)

// ranOn returns the facts of a request that has reached some backends in turn, such as "a b", and some further facts.
func ranOn(runs string, more ...facts) facts {
	backends := strings.Fields(runs)
	all := facts{
		"runs":                   runs,
		"{rp.retries}":           strconv.Itoa(len(backends) - 1),
		"{rp.upstream.hostport}": backends[len(backends)-1],
		"{rp.upstream.fails}":    "0",
	}
	for _, f := range more {
		maps.Copy(all, f)
	}
	return all
}

// failuresOn returns the fact that Caddy has counted a passive failure against each of some backends.
func failuresOn(backends string) facts { return facts{"passive failures": backends} }

// privateCookie is how a response with the ring's cookie differs from one without.
var privateCookie = facts{"ring's cookies": "1", "header Cache-Control": "private"}

// oneMoreTry is for ranOn, after a try that has reached no backend.
var oneMoreTry = facts{"{rp.retries}": "1"}
