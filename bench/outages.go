package main

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// checks says how a proxy finds out about a backend, besides retrying.
type checks struct{ active, passive bool }

// stickyProxy keeps the users of a session app. start returns nil if it has no such checks.
type stickyProxy struct {
	name  string
	peer  rig.Peer
	start func(s settings, backends []string, c checks) (*rig.Process, error)
}

func caddyWith(name, before, policy string) stickyProxy {
	return stickyProxy{name: name, start: func(s settings, backends []string, c checks) (*rig.Process, error) {
		caddy, err := startCaddy(s, fmt.Sprintf("%s\nreverse_proxy %s {\nlb_policy %s\nlb_retries 1\n%s%s}", before, strings.Join(backends, " "), policy,
			when(c.active, "health_uri /health\nhealth_interval 200ms\n"), when(c.passive, "fail_duration 2s\n")))
		return caddy.Process, err
	}}
}

func linesOf(format string, addresses []string) string {
	var lines strings.Builder
	for _, address := range addresses {
		fmt.Fprintf(&lines, format+"\n", address)
	}
	return lines.String()
}

var stickyProxies = []stickyProxy{
	caddyWith("browser", "", "consistent_ring browser {\npin {\nstore memory\n}\n}"),
	caddyWith("cookie with pin and hold", "ring_learn", "consistent_ring cookie connect.sid {\npin {\nstore memory\nhold 10s\n}\n}"),
	caddyWith("the same without hold", "ring_learn", "consistent_ring cookie connect.sid {\npin {\nstore memory\n}\n}"),
	caddyWith("Caddy cookie", "", "cookie"),
	{"HAProxy stick table", rig.HAProxy, func(s settings, backends []string, c checks) (*rig.Process, error) {
		if c.passive {
			return nil, nil
		}
		config := "backend app\nretries 3\noption redispatch\nstick-table type string len 64 size 10k expire 1h\n" +
			"stick on req.cook(connect.sid)\nstick store-response res.cook(connect.sid)\n" + when(c.active, "option httpchk GET /health\ndefault-server check inter 200ms fall 1 rise 1\n")
		return rig.HAProxy.Start(s.dir, config+linesOf("server %s %[1]s", backends))
	}},
	{"nginx sticky learn", rig.Nginx, func(s settings, backends []string, c checks) (*rig.Process, error) {
		if c.active {
			return nil, nil
		}
		// A variable cannot name a cookie with a dot.
		config := `map $upstream_http_set_cookie $issued { "~connect.sid=([^;]+)" $1; }` + "\n" + `map $http_cookie $sent { "~connect.sid=([^;]+)" $1; }` + "\nupstream app {\n"
		config += linesOf("server %s "+map[bool]string{true: "fail_timeout=2s;", false: "max_fails=0;"}[c.passive], backends)
		return rig.Nginx.Start(s.dir, config+"sticky learn create=$issued lookup=$sent zone=sessions:1m;\n}")
	}},
}

// stumble is a fault of one backend. visit has some of its users fetch a page at once.
type stumble struct {
	name string
	checks
	happen func(app *rig.SessionApp, visit func(path string, users int)) error
}

const stumbled = 30

var stumbles = []stumble{
	{"It restarts for 1 s; sessions are on disk", checks{}, func(app *rig.SessionApp, visit func(string, int)) error {
		app.Kill()
		restarted := make(chan error, 1)
		time.AfterFunc(time.Second, func() { restarted <- app.Start() })
		visit("/me", stumbled)
		return <-restarted
	}},
	{"It cuts one GET of each user", checks{}, func(_ *rig.SessionApp, visit func(string, int)) error {
		visit("/cut", stumbled)
		return nil
	}},
	{"One request fails, with passive checks", checks{passive: true}, func(_ *rig.SessionApp, visit func(string, int)) error {
		visit("/cut", 1)
		visit("/me", stumbled)
		time.Sleep(3 * time.Second)
		return nil
	}},
	{"Its health check fails for 2 s", checks{active: true}, func(app *rig.SessionApp, visit func(string, int)) error {
		app.Sick.Store(true)
		time.AfterFunc(2*time.Second, func() { app.Sick.Store(false) })
		time.Sleep(600 * time.Millisecond)
		visit("/me", stumbled)
		time.Sleep(2 * time.Second)
		return nil
	}},
	{"It dies for good; half its users come at once, and the rest after those", checks{}, func(app *rig.SessionApp, visit func(string, int)) error {
		app.Kill()
		visit("/me", stumbled/2)
		return nil
	}},
}

func outages(s settings) error {
	rows := [][]string{{""}}
	for _, c := range stumbles {
		rows = append(rows, []string{c.name})
	}
	for _, proxy := range stickyProxies {
		if _, err := proxy.peer.Find(); proxy.peer != "" && err != nil {
			fmt.Printf("\nLeft out: %s, because %v\n", proxy.name, err)
			continue
		}
		progress.Printf("outages: %s", proxy.name)
		var cells []string
		for _, c := range stumbles {
			cell, err := c.run(s, proxy)
			if err != nil && strings.Contains(err.Error(), `unknown directive "sticky"`) {
				fmt.Printf("\nLeft out: %s, because this nginx is too old for it; conda-forge has a later one\n", proxy.name)
				break
			} else if err != nil {
				return fmt.Errorf("%s: %s: %w", proxy.name, c.name, err)
			}
			cells = append(cells, cell)
		}
		for i := 0; len(cells) == len(stumbles) && i < len(rows); i++ {
			rows[i] = append(rows[i], append([]string{proxy.name}, cells...)[i])
		}
	}
	printTable("One backend stumbles. Of its 30 users: logged out for good, and requests failed; the longest wait during the fault, and after it", rows)
	return nil
}

func (c stumble) run(s settings, proxy stickyProxy) (cell string, err error) {
	var apps []*rig.SessionApp
	var addresses []string
	for range 3 {
		app := rig.NewSessionApp()
		if err := app.Start(); err != nil {
			return "", err
		}
		defer app.Kill()
		apps, addresses = append(apps, app), append(addresses, app.Address)
	}
	process, err := proxy.start(s, addresses, c.checks)
	if err != nil || process == nil {
		return "", err
	}
	defer process.Stop()
	// Go's client sends a request again if a connection that it has used before is cut.
	client := &http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}
	var users []*rig.Visitor
	for tries := 0; len(users) < stumbled; tries++ {
		v, err := rig.LogIn(client, process.Address)
		if err != nil || tries > 1000 {
			return "", errors.Join(errors.New("too few users could log in"), err)
		}
		if v.Backend == addresses[0] {
			users = append(users, v)
		}
	}
	var mu sync.Mutex
	var failed, loggedOut int
	var longest time.Duration
	visit := func(path string, n int) {
		var visits sync.WaitGroup
		for _, v := range users[:n] {
			visits.Go(func() {
				start := time.Now()
				status := v.Get(client, process.Address, path).Status
				mu.Lock()
				defer mu.Unlock()
				if longest = max(longest, time.Since(start)); status == http.StatusUnauthorized {
					loggedOut++
				} else if status != http.StatusOK {
					failed++
				}
			})
		}
		visits.Wait()
	}
	err = c.happen(apps[0], visit)
	during := longest
	loggedOut, longest = 0, 0
	visit("/me", stumbled)
	return fmt.Sprintf("%d, %d; %.1f s, %.1f s", loggedOut, failed, during.Seconds(), longest.Seconds()), err
}
