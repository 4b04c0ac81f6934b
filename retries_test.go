package consistentring_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// passiveFailures adds up what Caddy's passive checks hold against the apps.
func (w *world) passiveFailures() (total int) {
	for _, upstream := range w.handler.Load().Upstreams {
		total += upstream.Fails()
	}
	return total
}

// answerPrompts has every app list no models, and answer any POST with a handler. It returns a function that counts those.
func (w *world) answerPrompts(handler http.HandlerFunc) (count func() int) {
	var mu sync.Mutex
	prompts := 0
	for _, a := range w.apps {
		a.handle(func(out http.ResponseWriter, r *http.Request) {
			if r.Method != post {
				http.NotFound(out, r)
				return
			}
			mu.Lock()
			prompts++
			mu.Unlock()
			_, _ = io.Copy(io.Discard, r.Body)
			handler(out, r)
		})
	}
	return func() int {
		mu.Lock()
		defer mu.Unlock()
		return prompts
	}
}

func breakingOff(out http.ResponseWriter, _ *http.Request) { out.Header().Set(breakOff, "yes") }

func hangingUp(out http.ResponseWriter, _ *http.Request) { out.Header().Set(hangUp, "yes") }

func withStatus(status int) http.HandlerFunc {
	return func(out http.ResponseWriter, _ *http.Request) { out.WriteHeader(status) }
}

func TestHowOftenAChatIsSent(t *testing.T) {
	const matchesNothing = "lb_retry_match path /never"
	emptyStream := func(out http.ResponseWriter, _ *http.Request) { out.Header().Set("Content-Type", "text/event-stream") }
	for _, c := range []struct {
		name, lines   string
		answer        http.HandlerFunc
		sends, status int
	}{
		{"no response", "", breakingOff, 2, 502},
		{"a gateway error", "", withStatus(504), 3, 504},
		{"too many requests", "", withStatus(429), 3, 429},
		{"an error of the server's own", "", withStatus(500), 1, 500},
		{"a stream that ends cleanly with no event", "", emptyStream, 1, 200},
		{"lb_retries is the limit", "lb_retries 1", withStatus(503), 2, 503},
		{"lb_retries adds no tries that Caddy would not make", "lb_retries 5", breakingOff, 2, 502},
		{"lb_retry_match forbids it after an error", matchesNothing, withStatus(503), 1, 503},
		{"lb_retry_match forbids it after no response", matchesNothing + "\nlb_retries 2", breakingOff, 1, 502},
		{"lb_retry_match asks for more", "lb_retry_match method POST\nlb_retries 4", breakingOff, 5, 502},
	} {
		t.Run(c.name, func(t *testing.T) {
			inWorld(t, byPrompt+"\n"+c.lines, func(t *testing.T, w *world) {
				sends := w.answerPrompts(c.answer)
				if got := w.ask(chat("m", "", "hello")).status; got != c.status {
					t.Errorf("the client got %d, want %d", got, c.status)
				}
				if sends() != c.sends {
					t.Errorf("it was sent %d times, want %d", sends(), c.sends)
				}
			})
		})
	}
}

func TestTheRingsOwnRetriesAddNoPassiveFailures(t *testing.T) {
	const passive = "\nfail_duration 30s\nunhealthy_status 5xx"
	askChat := func(w *world) { w.ask(chat("m", "", "hello")) }
	for _, c := range []struct {
		name, lines string
		send        func(*world)
		want        int
	}{
		{"a chat that is cut", byPrompt, func(w *world) { w.answerPrompts(hangingUp); askChat(w) }, 1},
		{"a chat that breaks off after its head", byPrompt, func(w *world) { w.answerPrompts(breakingOff); askChat(w) }, 0},
		{"a chat that gets 503", byPrompt, func(w *world) { w.answerPrompts(withStatus(503)); askChat(w) }, 1},
		{"a newcomer that is cut", sessionPolicies["browser"], func(w *world) { w.send(newUser(), get, "/rude") }, 1},
		{"under another policy", sessionPolicies["Caddy's fallback"], func(w *world) { w.send(newUser(), get, "/rude") }, 1},
		{"under another ring", sessionPolicies["a ring's fallback"], func(w *world) { w.send(newUser(), get, "/rude") }, 1},
		{"a user that is cut", sessionPolicies["browser"], func(w *world) { w.send(w.logIn(1)[0][0], get, "/rude") }, 1},
		{"the operator's retries count", "lb_policy consistent_ring\nlb_retries 1", func(w *world) { w.send(newUser(), get, "/rude") }, 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			inWorld(t, c.lines+passive, func(t *testing.T, w *world) {
				c.send(w)
				if got := w.passiveFailures(); got != c.want {
					t.Errorf("%d passive failures, want %d", got, c.want)
				}
			})
		})
	}
}

func TestATryOnAStandInStillCountsAsLoad(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring header X-Key\nfail_duration 30s", func(t *testing.T, w *world) {
		u := w.logIn(1)[0][0]
		w.apps[0].set(refusing)
		for _, a := range w.apps[1:] {
			a.handle(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
		}
		var running sync.WaitGroup
		running.Go(func() { w.send(u, get, "/") })
		time.Sleep(500 * time.Millisecond)
		members := w.status().Members
		if inFlight := members[1].InFlight + members[2].InFlight; inFlight != 1 {
			t.Errorf("%d requests are in flight, want 1", inFlight)
		}
		running.Wait()
	})
}

func TestAWaitIsNotTheBackendsLatency(t *testing.T) {
	for _, extra := range []string{"", "lb_retries 1", "lb_try_duration 1s"} {
		inWorld(t, sessionPolicies["browser"]+"\nfail_duration 30s\nunhealthy_latency 2s\n"+extra, func(t *testing.T, w *world) {
			its := w.logIn(3)[0]
			w.apps[0].suffer(refusing, 4*time.Second)
			w.browse(its, post, 0).want(t, 0, 0)
			if got := w.passiveFailures(); got > 0 {
				t.Errorf("%q: %d passive failures", extra, got)
			}
		})
	}
	inWorld(t, byPrompt+"\nfail_duration 30s\nunhealthy_latency 500ms\nunhealthy_request_count 1\nlb_try_duration 1m", func(t *testing.T, w *world) {
		w.serveLLMs(1, func(_ int, l *rig.LLM) { l.Work = 400 * time.Millisecond })
		var all sync.WaitGroup
		for i := range 12 {
			all.Go(func() { w.ask(chat("m", "", fmt.Sprint(i))) })
		}
		all.Wait()
		if got := w.passiveFailures(); got > 0 {
			t.Errorf("waiting for slots has caused %d passive failures", got)
		}
	})
}

func TestARequestThatCrashesBackendsReachesTwo(t *testing.T) {
	for _, policy := range []string{"header X-Key", "header X-None", "browser"} {
		for _, known := range []bool{false, true} {
			inWorld(t, "lb_policy consistent_ring "+policy, func(t *testing.T, w *world) {
				u := newUser()
				if known {
					w.send(u, get, "/")
					w.send(u, get, "/")
				}
				for _, a := range w.apps {
					a.handle(func(out http.ResponseWriter, _ *http.Request) {
						a.set(refusing)
						out.Header().Set(hangUp, "yes")
					})
				}
				w.send(u, get, "/")
				alive := slices.DeleteFunc(slices.Clone(w.apps), func(a *app) bool { return a.faultAt(time.Now()) != none })
				if len(alive) != 1 {
					t.Errorf("%s, known %v: %d backends are left, want 1", policy, known, len(alive))
				}
			})
		}
	}
}

func TestFewConnectionAttemptsRunIntoTheTimeout(t *testing.T) {
	for _, policy := range []string{"header X-Key", "browser", "prompt"} {
		inWorld(t, "lb_policy consistent_ring "+policy, func(t *testing.T, w *world) {
			for _, a := range w.apps {
				a.set(dropping)
			}
			timeToFail := func() time.Duration {
				began := time.Now()
				if got := w.send(newUser(), get, "/").status; got != http.StatusBadGateway {
					t.Errorf("%s: status %d", policy, got)
				}
				return time.Since(began)
			}
			if took := timeToFail(); took != 2*dialTimeout {
				t.Errorf("%s: the first request took %v", policy, took)
			}
			timeToFail()
			if took := timeToFail(); took != dialTimeout {
				t.Errorf("%s: with all backends known to be down, a request took %v", policy, took)
			}
		})
	}
}

func TestCaddysOwnShortageMovesNobody(t *testing.T) {
	for _, policy := range []string{"header X-Key", "browser", "browser\nlb_retries 2"} {
		inWorld(t, "lb_policy consistent_ring "+policy, func(t *testing.T, w *world) {
			its := w.logIn(5)[0]
			w.apps[0].set(outOfPorts)
			if got := w.browse(its, get, 3*hold); got.moved > 0 {
				t.Errorf("%q: %d users moved", policy, got.moved)
			}
			status := w.status()
			if state := status.Members[0].State; state != "up" {
				t.Errorf("%q: the backend is %s", policy, state)
			}
			if !strings.Contains(fmt.Sprint(status.Warnings), "Caddy itself has run out") {
				t.Errorf("%q: the warnings are %q", policy, status.Warnings)
			}
			w.apps[0].set(none)
			w.browse(its, get, 0).want(t, 0, 0)
		})
	}
}

func TestAGRPCErrorCountsLikeItsHTTPStatus(t *testing.T) {
	for code, counts := range map[string]bool{"14": true, "2": true, "13": true, "15": true, "0": false, "5": false, "16": false} {
		inWorld(t, "lb_policy consistent_ring header X-Key {\npin\n}", func(t *testing.T, w *world) {
			w.apps[0].handle(func(out http.ResponseWriter, _ *http.Request) { out.Header().Set("Grpc-Status", code) })
			drawn := 0
			for range 200 {
				if w.send(newUser(), post, "/").app == w.apps[0] {
					drawn++
				}
			}
			if avoided := drawn <= 5; avoided != counts {
				t.Errorf("with grpc-status %s the backend drew %d of 200 newcomers", code, drawn)
			}
		})
	}
}

func TestAGetWithABodyOfUnknownLengthIsSentAgain(t *testing.T) {
	for _, policy := range []string{"browser", "uri\nlb_retries 1"} {
		inWorld(t, "lb_policy consistent_ring "+policy, func(t *testing.T, w *world) {
			// This is how every GET comes over HTTP/3.
			w.sendBody(newUser(), get, "/rude", io.MultiReader())
			if sends := w.apps[0].requests.Load() + w.apps[1].requests.Load() + w.apps[2].requests.Load(); sends != 2 {
				t.Errorf("%q: it was sent %d times, want 2", policy, sends)
			}
		})
	}
}

func TestStalledUploadsCostOtherChatsNoFailover(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(4, nil)[0].Fault.Store(http.StatusServiceUnavailable)
		var stalled sync.WaitGroup
		rest, stall := io.Pipe()
		start := `{"messages": [{"role": "user", "content": "` + strings.Repeat("x", 40<<20)
		for range 2 {
			stalled.Go(func() { w.sendBody(newUser(), post, chatPath, io.MultiReader(strings.NewReader(start), rest)) })
		}
		time.Sleep(time.Second)
		for i := range 12 {
			if got := w.ask(chat("m", "", fmt.Sprint(i, strings.Repeat("y", i*20_000)))).status; got != http.StatusOK {
				t.Errorf("chat %d got %d", i, got)
			}
		}
		_ = stall.Close()
		stalled.Wait()
	})
}

func TestAPromptWhoseClientHasLeftIsNotCountedAsSent(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(1, func(_ int, l *rig.LLM) { l.Work, l.TellsSlots = time.Minute, true })
		sent := func() (bytes int64) {
			for _, m := range w.status().Members {
				bytes += m.Prompts.Sent
			}
			return bytes
		}
		var busy sync.WaitGroup
		for i := range 3 {
			busy.Go(func() { w.ask(chat("m", "", fmt.Sprint(i))) })
			time.Sleep(time.Second)
		}
		before := sent()
		w.askAs(&user{patience: time.Second}, chat("m", "", "too late"))
		if after := sent(); after != before {
			t.Errorf("%d more bytes count as sent", after-before)
		}
		busy.Wait()
	})
}

func TestAListOfModelsKeepsItsQuery(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		for _, a := range w.apps {
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				_, _ = fmt.Fprintf(out, `{"models": [{"name": %q}]}`, r.URL.RawQuery)
			})
		}
		if got := w.send(newUser(), get, "/api/tags?limit=1").body; !strings.Contains(got, "limit=1") {
			t.Errorf("the servers have answered %s", got)
		}
	})
}

func TestAPanicUnderACopyFailsOnlyItsRequest(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring uri {\nbroadcast PURGE\n}", func(t *testing.T, w *world) {
		w.apps[1].handle(func(http.ResponseWriter, *http.Request) { panic("a fault in the transport") })
		if got := w.send(newUser(), "PURGE", "/").status; got != http.StatusBadGateway {
			t.Errorf("status %d", got)
		}
	})
}

func TestAMissingModelIsNoPassiveFailure(t *testing.T) {
	inWorld(t, byPrompt+"\nfail_duration 30s\nunhealthy_status 5xx", func(t *testing.T, w *world) {
		for _, a := range w.apps {
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				if r.URL.Path != "/v1/models" {
					out.WriteHeader(http.StatusNotFound)
				}
				_, _ = io.WriteString(out, `{"data": [{"id": "known"}]}`)
			})
		}
		w.apps[0].set(refusing)
		// A request with no key goes anywhere, and so finds out before long that the first server is away.
		for w.passiveFailures() == 0 {
			w.send(newUser(), get, "/")
		}
		before := w.passiveFailures()
		if got := w.ask(chat("unknown", "", "hello")).status; got != http.StatusServiceUnavailable {
			t.Errorf("status %d", got)
		}
		if added := w.passiveFailures() - before; added > 0 {
			t.Errorf("%d passive failures were added", added)
		}
	})
}

func TestARefusalGivesTheRingsOwnRetryNoFurtherTries(t *testing.T) {
	for _, policy := range []string{"browser", "prompt"} {
		inWorld(t, "lb_policy consistent_ring "+policy+"\nlb_try_duration 3s", func(t *testing.T, w *world) {
			w.apps[0].set(gateway)
			w.apps[1].set(refusing)
			w.apps[2].set(refusing)
			for range 10 {
				before := w.apps[0].requests.Load()
				w.send(newUser(), get, "/")
				if sends := w.apps[0].requests.Load() - before; sends != 1 {
					t.Fatalf("%s: the one live backend has run a request %d times", policy, sends)
				}
			}
		})
	}
}

func TestARetryFindsTheBackendsThatAReloadHasAdded(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring header X-Key\nlb_try_duration 5s", func(t *testing.T, w *world) {
		all := w.config
		w.config = strings.Replace(all, "APP1 APP2 ", "", 1)
		w.reload()
		w.apps[0].set(refusing)
		time.AfterFunc(time.Second, func() {
			w.config = strings.Replace(all, "APP0 ", "", 1)
			w.reload()
		})
		if got := w.send(newUser(), get, "/").status; got != http.StatusOK {
			t.Errorf("status %d", got)
		}
	})
}

func TestAUserWaitsOnlyForHoldWhileAllBackendsDropConnections(t *testing.T) {
	inWorld(t, sessionPolicies["browser"], func(t *testing.T, w *world) {
		u := w.logIn(1)[0][0]
		for _, a := range w.apps {
			a.set(dropping)
		}
		if got := w.browse([]*user{u}, get, 0); got.longest > dialTimeout+hold {
			t.Errorf("the user has waited %v", got.longest)
		}
	})
}
