package consistentring_test

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func browserWith(options string) string {
	return "lb_policy consistent_ring browser {\n" + options + "\n}"
}

// answerWith has all apps give some header lines, and say which cookies they have got.
func (w *world) answerWith(lines ...string) {
	for _, a := range w.apps {
		a.handle(func(out http.ResponseWriter, r *http.Request) {
			out.Header()["Got-Cookie"] = r.Header["Cookie"]
			for _, line := range lines {
				field, value, _ := strings.Cut(line, ": ")
				out.Header().Add(field, value)
			}
		})
	}
}

// attributes gives those of each cookie of the ring's, with no regard to those that never change.
func (r reply) attributes() string {
	var all []string
	for _, line := range r.header["Set-Cookie"] {
		if strings.HasPrefix(line, "ring_") {
			_, attributes, _ := strings.Cut(line, "; Path=/; ")
			all = append(all, strings.Replace(attributes, "HttpOnly", "", 1))
		}
	}
	return strings.Join(strings.Fields(strings.ReplaceAll(strings.Join(all, " | "), ";", "")), " ")
}

func (w *world) everyone(each int) []*user {
	byApp := w.logIn(each)
	return slices.Concat(byApp[:]...)
}

func TestTheCookieReachesCaddyWheneverTheAppsWould(t *testing.T) {
	const month, secure = "Max-Age=2592000", " Secure SameSite=None"
	for _, c := range []struct{ options, protocol, apps, want string }{
		{"", "", "sid=1", month},
		{"", "", "sid=1; Max-Age=60", month},
		{"", "HTTPS, http", "sid=1", month + secure},
		{"", "", "sid=1; secure", month + secure},
		{"", "", "sid=1; Secure; SameSite=None; Partitioned", month + secure + " Partitioned"},
		{"", "", "sid=1; Domain=.Example.com", month + " | Domain=example.com " + month},
		{"cookie_domain example.org\ncookie_age 1d", "", "sid=1; Domain=example.com; Max-Age=9999999", "Max-Age=86400 | Domain=example.org Max-Age=86400"},
		{"cookie_age session", "https", "sid=1; Max-Age=9999999", secure[1:]},
	} {
		inWorld(t, browserWith("pin 80s\n"+c.options), func(t *testing.T, w *world) {
			u := newUser()
			u.header = http.Header{"X-Forwarded-Proto": {c.protocol}}
			w.answerWith("Set-Cookie: " + c.apps)
			first := w.send(u, get, "/")
			w.answerWith()
			quiet := w.send(u, get, "/")
			time.Sleep(10 * time.Second)
			renewal := w.send(u, get, "/")
			if got := first.attributes(); got != c.want {
				t.Errorf("%+v: the first cookie has %q", c, got)
			}
			if got := quiet.attributes(); got != "" {
				t.Errorf("%+v: a cookie with %q was set before it was due", c, got)
			}
			if got := renewal.attributes(); got != c.want {
				t.Errorf("%+v: the renewed cookie has %q", c, got)
			}
			if got := renewal.header.Get("Got-Cookie"); got != "sid=1" {
				t.Errorf("%+v: the app got the cookies %q", c, got)
			}
		})
	}
}

func TestARenewalKeepsTheLifeOfTheAppsCookie(t *testing.T) {
	inWorld(t, browserWith("pin 80s"), func(t *testing.T, w *world) {
		u := newUser()
		w.answerWith("Set-Cookie: sid=1; Max-Age=9000000")
		first := w.send(u, get, "/")
		w.answerWith()
		time.Sleep(10 * time.Second)
		if got := first.attributes(); got != "Max-Age=9000000" {
			t.Errorf("the first cookie has %q", got)
		}
		if got := w.send(u, get, "/").attributes(); got != "Max-Age=8999990" {
			t.Errorf("the renewed cookie has %q", got)
		}
		w.reloadWith(browserWith("pin 60d"))
		if got := w.send(newUser(), get, "/").attributes(); got != "Max-Age=5184000" {
			t.Errorf("with a long idle time: %s", got)
		}
	})
}

func TestNoSharedCacheGetsTheCookie(t *testing.T) {
	inWorld(t, browserWith("")+"\nheader_down Cache-Control ^late$ max-age=60", func(t *testing.T, w *world) {
		for lines, want := range map[string]string{
			"Cache-Control: public, max-age=60": "", "Cache-Control: late": "", "X-Other: 1": "private", "Cache-Control: public, max-age=0": "private, max-age=0",
			"Cache-Control: public, max-age=60|Set-Cookie: sid=1": "private, max-age=60",
		} {
			w.answerWith(strings.Split(lines, "|")...)
			got := w.send(newUser(), get, "/")
			gotCookie := got.attributes() != ""
			if gotCookie != (want != "") {
				t.Errorf("%s: the response has the cookie: %v", lines, gotCookie)
			}
			if control := got.header.Get("Cache-Control"); gotCookie && control != want {
				t.Errorf("%s: Cache-Control is %q, want %q", lines, control, want)
			}
		}
	})
}

func TestIdleUsersReturnUnlessTheirBackendIsOnItsWayOut(t *testing.T) {
	inWorld(t, browserWith("pin 80s"), func(t *testing.T, w *world) {
		users := w.logIn(5)
		everyone := slices.Concat(users[:]...)
		time.Sleep(2 * time.Minute)
		w.browse(everyone, get, 0).want(t, 0, 0)
		w.drain(cluster.Order{Names: []string{w.apps[0].address}})
		// The second of these requests renews no cookie, so that its date is older than the idle time.
		for _, pause := range []time.Duration{8 * time.Second, 77 * time.Second} {
			time.Sleep(pause)
			w.browse(everyone, get, 0).want(t, 0, 0)
		}
		w.reloadWith(browserWith("pin 80s\nweight APP1 0"))
		time.Sleep(2 * time.Minute)
		w.browse(users[2], get, 0).want(t, 0, 0)
		w.browse(slices.Concat(users[0], users[1]), get, 0).want(t, 0, 10)
	})
}

func TestANewNameOrSecretCostsNobody(t *testing.T) {
	for _, options := range []string{"name shop", "secret s3cret", "name shop\nsecret s3cret"} {
		inWorld(t, browserWith(""), func(t *testing.T, w *world) {
			users := w.everyone(10)
			w.reloadWith(browserWith("pin 80s\n" + options))
			w.browse(users, get, 0).want(t, 0, 0)
			// Their new cookies now stand by themselves.
			time.Sleep(2 * time.Minute)
			w.browse(users, get, 0).want(t, 0, 0)
		})
	}
	inWorld(t, browserWith("secret old"), func(t *testing.T, w *world) {
		users := w.everyone(10)
		w.restartWith(browserWith("secret new"))
		w.browse(users, get, 0).want(t, 0, 0)
	})
}

func TestUndoingANewNameUndoesNoMove(t *testing.T) {
	inWorld(t, browserWith(""), func(t *testing.T, w *world) {
		users, order := w.logIn(5)[0], cluster.Order{Names: []string{w.apps[0].address}, Now: true}
		w.reloadWith(browserWith("name shop"))
		w.drain(order)
		w.browse(users, get, 0).want(t, 0, 5)
		_, _ = cluster.Process.Undrain(order)
		w.reloadWith(browserWith(""))
		w.browse(users, get, 3*time.Second).want(t, 0, 0)
	})
}

func newBrowser(agent string) *user {
	u := newUser()
	u.header = http.Header{"User-Agent": {"Mozilla/5.0 " + agent}}
	return u
}

func TestABrowsersFirstRequestsGoToOneBackend(t *testing.T) {
	for _, options := range []string{"", "fallback round_robin", "version canary 50% APP2"} {
		inWorld(t, browserWith(options), func(t *testing.T, w *world) {
			for i := range 30 {
				var calls sync.WaitGroup
				var apps [4]*app
				for call := range apps {
					calls.Go(func() {
						time.Sleep(time.Duration(call*call) * 10 * time.Millisecond)
						apps[call] = w.send(newBrowser(fmt.Sprint(i)), get, "/").app
					})
				}
				calls.Wait()
				if len(slices.Compact(apps[:])) != 1 {
					t.Fatalf("%q: one browser has reached several backends", options)
				}
			}
		})
	}
}

func TestACrowdBehindOneAddressFollowsWeightsAndShares(t *testing.T) {
	const crowd = 3000
	for options, want := range map[string]float64{"": 1.0 / 3, "version canary 10% APP2": 0.1, "fallback weighted_round_robin 5 4 1": 0.1} {
		inWorld(t, browserWith(options), func(t *testing.T, w *world) {
			for range crowd {
				w.send(newBrowser("of the office"), get, "/")
			}
			// The margin is over five standard deviations.
			if share := float64(w.apps[2].requests.Load()) / crowd; math.Abs(share-want) > 0.05 {
				t.Errorf("%q: the third backend got %.3f, want %.3f", options, share, want)
			}
			if live := w.status().Pins.Live; live != 0 {
				t.Errorf("%q: %d users are counted", options, live)
			}
			if warnings := w.status().Warnings; len(warnings) > 0 {
				t.Errorf("%q: status warns: %q", options, warnings)
			}
		})
	}
}

func TestADrainWaitsForUsersWhoAreNotCounted(t *testing.T) {
	for name, arrive := range map[string]func(w *world){
		"one request": func(w *world) { w.newcomers(40) },
		"a restart": func(w *world) {
			w.newcomers(40)
			w.restartWith(browserWith("pin 1m {\nmax 20\n}"))
		},
		"a full table": func(w *world) {
			users := w.logIn(5)
			time.Sleep(time.Minute)
			w.browse(users[0], get, 0)
			w.drain(cluster.Order{Names: []string{w.apps[0].address}})
			time.Sleep(5 * time.Second)
			crowd, _ := w.newcomers(100)
			w.browse(crowd, get, 0)
		},
	} {
		inWorld(t, browserWith("pin 1m {\nmax 20\n}"), func(t *testing.T, w *world) {
			arrive(w)
			order := cluster.Order{Names: []string{w.apps[0].address}}
			state := w.drain(order)
			if state.Done() {
				t.Errorf("%s: the drain is done at once: %+v", name, state)
			}
			if state.Pins > 0 {
				t.Errorf("%s: the drain counts %d users", name, state.Pins)
			}
			time.Sleep(70 * time.Second)
			if state := w.drain(order); !state.Done() {
				t.Errorf("%s: after the idle time, %+v", name, state)
			}
		})
	}
}

func TestStatusSaysWhenCookiesAreLosingUsers(t *testing.T) {
	for lines, want := range map[string]string{"lb_policy consistent_ring cookie sid": `add "pin"`, browserWith(""): "without the ring's"} {
		inWorld(t, lines, func(t *testing.T, w *world) {
			users, _ := w.newcomers(5)
			for _, u := range users {
				delete(u.cookies, "ring_sessions")
			}
			w.browse(users, get, 0)
			if warnings := fmt.Sprint(w.status().Warnings); !strings.Contains(warnings, want) {
				t.Errorf("%s: %s", lines, warnings)
			}
		})
	}
}

func TestLookupSaysWhatItKnows(t *testing.T) {
	inWorld(t, browserWith(""), func(t *testing.T, w *world) {
		u := w.logIn(1)[0][0]
		lookUp := func(text string) report.Lookup {
			found, _ := cluster.Process.Live()[0].Lookup("", text)
			return found
		}
		value := u.cookies["ring_sessions"]
		for _, text := range []string{value, "ring_sessions=" + value, "sid=1; ring_sessions=" + value + "; a=b"} {
			found := lookUp(text)
			if found.Pin != u.home.address {
				t.Errorf("%s: the pin is %q, want %s", text, found.Pin, u.home.address)
			}
			if found.Unknown != "" {
				t.Errorf("%s is unknown: %s", text, found.Unknown)
			}
		}
		hash := lookUp(value).KeyHash
		for _, text := range []string{"alice", hash, "key_hash=" + hash} {
			found := lookUp(text)
			if found.Unknown == "" {
				t.Errorf("%s passes for known: %+v", text, found)
			}
			if found.Upstream != "" {
				t.Errorf("%s is said to go to %s", text, found.Upstream)
			}
		}
		w.drain(cluster.Order{Names: []string{u.home.address}, Now: true})
		w.browse([]*user{u}, get, 0).want(t, 0, 1)
		found := lookUp(hash)
		if found.Earlier == nil {
			t.Fatalf("the move is not shown: %+v", found)
		}
		if found.Earlier.Cause != "drain_now" {
			t.Errorf("the cause is %q, want drain_now", found.Earlier.Cause)
		}
		if found.Upstream != u.home.address {
			t.Errorf("the user is said to go to %q, want %s", found.Upstream, u.home.address)
		}
		if w.status().Moves[0].Client == "" {
			t.Error("the move names no client")
		}
	})
}

func TestANewSecretKeepsTheCookiesName(t *testing.T) {
	inWorld(t, browserWith("secret first"), func(t *testing.T, w *world) {
		const site = "http://example.com:8443/"
		u := newUser()
		home := w.send(u, get, site).app
		w.send(u, get, site)
		w.reloadWith(browserWith("secret second"))
		if got := w.send(u, get, site).app; got != home {
			t.Errorf("the user went from %s to %v", home.address, got)
		}
		if len(u.cookies) != 2 {
			t.Errorf("the browser has %v, want the app's cookie and one of the ring's", u.cookies)
		}
	})
}
