package affinity

import (
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

var browsers = Options{Hold: hold, Cookie: "ring", Secret: "s3cret"}

func TestTheCookieDecidesOnAnyCaddyAndOnlyUsersWhoReturnAreCounted(t *testing.T) {
	withSite(t, browsers, func(t *testing.T, s *site) {
		other, jars := newSite(t, browsers), make([]string, 50)
		other.list("d:1", "c:1", "b:1", "a:1")
		for i := range jars {
			home := s.browse(&jars[i])
			if before := jars[i]; other.browse(&jars[i]) != home || jars[i] != before {
				t.Fatalf("a user of %s has moved, or got another cookie", home)
			}
		}
		if s.pins.Size() != 0 || other.pins.Size() != 50 {
			t.Errorf("%d and %d users are counted", s.pins.Size(), other.pins.Size())
		}
	})
}

func TestACookieIsRenewedEightTimesAndLapsesWhenIdle(t *testing.T) {
	withSite(t, browsers, func(t *testing.T, s *site) {
		var jar string
		home, values := s.browse(&jar), map[string]bool{}
		s.servers[home].member.Set(balance.Draining, true)
		for range 48 {
			time.Sleep(time.Hour)
			if values[jar] = true; s.browse(&jar) != home {
				t.Fatal("the user has moved")
			}
		}
		if time.Sleep(24*time.Hour + time.Second); len(values) != 16 || s.browse(&jar) == home {
			t.Errorf("%d cookies in two days, or the last has not lapsed", len(values))
		}
	})
}

func TestACookieMovesOnceAndOnlyWithAnAnswer(t *testing.T) {
	withSite(t, browsers, func(t *testing.T, s *site) {
		var jar string
		home := s.browse(&jar)
		s.browse(&jar)
		first := jar
		for _, server := range s.servers {
			server.refuses.Store(true)
		}
		if s.browse(&jar) != "" || jar != first {
			t.Error("the cookie has changed")
		}
		for _, server := range s.servers {
			server.refuses.Store(false)
		}
		s.pass(2 * time.Second)
		s.servers[home].member.Set(balance.Draining|balance.Cleared, true)
		heir := s.browse(&jar)
		if late := s.browse(&first); heir == home || late != heir || newSite(t, browsers).browse(&jar) != heir || s.pins.Moved.Load() != 1 || s.pins.ByMember()[heir] != 1 {
			t.Errorf("from %s to %s, and a late request to %s, with %v", home, heir, late, s.pins.ByMember())
		}
	})
}

func TestAFreshCookieWaitsForAMemberThatOnlyAnotherCaddyHasYet(t *testing.T) {
	withSite(t, browsers, func(t *testing.T, s *site) {
		s.list("d:1")
		var jar string
		s.browse(&jar)
		s.list("a:1")
		// All sites of a test are one process, so the cookie has to be told that it is another's.
		cookie := s.pool.Browser.Read(http.Header{"Cookie": {jar}}, time.Now())
		cookie.foreign = true
		decide := func() Decision {
			var stay Stay
			defer stay.End()
			return stay.DecideByCookie(s.pool, cookie, &balance.Request{Attempt: balance.Attempt{Upstreams: s.upstreams}})
		}
		if time.Sleep(hold - time.Second); time.Until(decide().Wait.Until) != time.Second {
			t.Errorf("a second before hold is over: %+v", decide())
		}
		time.Sleep(time.Second)
		if d := decide(); d.Waits() || !d.Moves {
			t.Errorf("once hold is over: %+v", d)
		}
	})
}

// The fixture comes from a separate implementation of the documented format, and must never be written again. A bubble's clock begins when it was set.
func TestCookieFormat1StillOpens(t *testing.T) {
	fixture, err := os.ReadFile("testdata/cookies-format1.tsv")
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(fixture)) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		withSite(t, Options{Cookie: "ring", Secret: fields[0]}, func(t *testing.T, s *site) {
			s.servers[fields[1]].member.Set(balance.Draining, true)
			jar := "a=b; ring=junk; ring=" + fields[2]
			for range 2 {
				if s.browse(&jar) != fields[1] {
					t.Errorf("%q is not followed", line)
				}
			}
		})
	}
}

func isANewcomersUnlessGenuine(t *testing.T, b *Browser, genuine, value string) {
	if c := b.Read(http.Header{"Cookie": {"ring=" + value}}, time.Now()); !c.set.IsZero() && !strings.Contains(value, genuine) {
		t.Fatalf("%q passes", value)
	}
}

func TestAForgedCutOrHugeCookieIsANewcomers(t *testing.T) {
	b, random := NewBrowser(&Options{Cookie: "ring", Secret: "s3cret", Idle: time.Hour}), rand.New(rand.NewPCG(1, 1))
	genuine := b.value(Newcomer().ID, "a:1", time.Now())
	isANewcomersUnlessGenuine(t, b, genuine, NewBrowser(&Options{Cookie: "ring"}).value(Newcomer().ID, "a:1", time.Now()))
	isANewcomersUnlessGenuine(t, b, genuine, strings.Repeat("1.", 1<<20))
	for range 5000 {
		at := random.IntN(len(genuine))
		isANewcomersUnlessGenuine(t, b, genuine, genuine[:at]+string(rune(random.IntN(128)))+genuine[at+1:])
		isANewcomersUnlessGenuine(t, b, genuine, genuine[:at])
	}
	if b.Read(http.Header{"Cookie": {"ring=" + genuine}}, time.Now()).set.IsZero() {
		t.Error("the genuine one does not pass")
	}
}

func FuzzAnyCookie(f *testing.F) {
	b := NewBrowser(&Options{Cookie: "ring", Secret: "s3cret", Idle: time.Hour})
	f.Add(b.value("AAAAAAAAAAAAAAAA", "a:1", time.Unix(0, 0)))
	f.Fuzz(func(t *testing.T, value string) { isANewcomersUnlessGenuine(t, b, "no cookie", value) })
}
