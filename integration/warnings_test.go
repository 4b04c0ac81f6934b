package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func TestAConfigThatBreaksUsersIsWarnedOf(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 3).addresses
	site := recipe(t, webAppsPage, ownCookie, "caddyfile", a)
	p := startProxy(t, "ring_learn header Set-Cookie `%3A(\\w+)`\n"+pinnedBy("id:{http.request.cookie.connect.sid}", a))
	p.entrance().browse(90)
	p.awaitWarning("ids are learned and none ever returns", "wrong field")

	f := fleet{startProxy(t, site), startProxy(t, site)}
	startFront(t, f).entrance(t).browse(180)
	for _, p := range f {
		p.awaitWarning("ids keep arriving that were never learned", "store redis")
	}
}

func TestARightConfigGetsNoWarningBesideCrawlersOrJustAfterItIsSwitchedOn(t *testing.T) {
	t.Parallel()
	for heading, page := range map[string]string{ownCookie: webAppsPage, webAppWithLogins: webAppsPage, "Several on one site": apisPage} {
		a := startSessionApps(t, 3).addresses
		p := startProxy(t, "reverse_proxy "+a[0])
		earlier := p.logIn(60)
		// A second ring's warning shows when the first has been checked too.
		p.reload(withOptions(recipe(t, page, heading, "caddyfile", a), "name shop") + "handle /last {\n" + ringOf(a, "", "") + "}")
		for i := range earlier {
			for range 8 {
				p.where("/", "User-Agent", "crawler")
			}
			p.get("/", "User-Agent", "scanner", "Cookie", fmt.Sprint("connect.sid=made-up-", i))
			earlier[i].Get(p.client, p.Site, "/me")
			earlier[i].Get(p.client, p.Site, "/")
		}
		p.wantLoggedIn(p.logIn(40))
		for range 200 {
			p.get("/last")
		}
		p.awaitLog("nearly all requests have no key", "")
		if shop := p.statuses()[1]; shop.Name != "shop" || shop.Warnings != nil {
			t.Errorf("%s: %s has %q", heading, shop.Name, shop.Warnings)
		}
	}
}

func TestAMistypedKeyIsWarnedOfAfterARightOne(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 3).addresses
	p := startProxy(t, sessionRing("cookie connect.sid", a, "", ""))
	p.wantLoggedIn(p.logIn(10))
	p.reload(sessionRing("header X-Usr", a, "", ""))
	// The first 200 requests are judged together with those from before the reload.
	eventually(t, "the ring warns", func() bool {
		for range 50 {
			p.get("/")
		}
		return p.logged("nearly all requests have no key") != nil
	})
}

func TestStatusSaysWhichSourceHasDecided(t *testing.T) {
	t.Parallel()
	p := startProxy(t, withOptions(recipe(t, apisPage, "SignalR", "caddyfile", startPool(t, 3).addresses), "key form room\nkey path_regexp ^/rooms/(\\w+)"))
	home := p.where("/rooms/blue/chat")
	if p.send("/", strings.NewReader("a=b&room=blue"), "Content-Type", "application/x-www-form-urlencoded").Body != home {
		t.Error("one room is on two backends")
	}
	for i := range 10 {
		token := fmt.Sprint("token", i)
		issuer := p.send("/hub/negotiate?negotiateVersion=1", http.NoBody, "X-Say", `{"connectionToken":"`+token+`"}`).Body
		if !strings.HasSuffix(issuer, p.where("/hub?id="+token)) {
			t.Errorf("%s has left its backend", token)
		}
	}
	wantIn(t, p.ring("status"), report.Sources([]report.Source{{Source: "signalr", Requests: 10}, {Source: "form room", Requests: 1}, {Source: `path_regexp ^/rooms/(\w+)`, Requests: 1}}))
}

func TestPastingThreeRecipesIsRefusedWithTheWayToCombineThem(t *testing.T) {
	t.Parallel()
	a, p := []string{"127.0.0.1:1"}, newProxy(t)
	site := route("/socket.io/*", recipe(t, apisPage, socketIO, "caddyfile", a)) + route("/files/*", recipe(t, apisPage, "tus uploads", "caddyfile", a)) + recipe(t, webAppsPage, ownCookie, "caddyfile", a)
	_, stderr, _ := p.try("", "validate", "--config", p.configFile("three", site))
	if combine := strings.Index(stderr, "use one reverse_proxy"); combine < 0 || combine > strings.Index(stderr, "give one of them a name") {
		t.Error(stderr)
	}
}
