package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// checks says how a proxy finds out about a backend, besides retrying. Active checks come at its default interval, unless eachSecond is set.
type checks struct{ active, eachSecond, passive bool }

// stickyProxy keeps the users of a session app. start returns no process if it has no such checks, and else perhaps a way to reload it.
type stickyProxy struct {
	name  string
	peer  rig.Peer
	start func(s settings, backends []string, c checks) (*rig.Process, func() error, error)
}

func caddyWith(name, policy string) stickyProxy {
	return stickyProxy{name: name, start: func(s settings, backends []string, c checks) (*rig.Process, func() error, error) {
		caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\n%s%s}", strings.Join(backends, " "), policy,
			when(c.active, "health_uri /health\n")+when(c.eachSecond, "health_interval 1s\n"), when(c.passive, "fail_duration 10s\n")))
		reload := func() error { return caddy.Command("reload", "--force", "--config", "first.caddyfile").Run() }
		return caddy.Process, reload, err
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
	caddyWith("browser", "consistent_ring browser"),
	caddyWith("cookie with pin", "consistent_ring cookie connect.sid {\npin\n}"),
	caddyWith("Caddy cookie", "cookie\nlb_retries 1"),
	{"HAProxy stick table", rig.HAProxy, func(s settings, backends []string, c checks) (*rig.Process, func() error, error) {
		if c.passive {
			return nil, nil, nil
		}
		config := "backend app\nretries 3\noption redispatch\nstick-table type string len 64 size 10k expire 1h\n" +
			"stick on req.cook(connect.sid)\nstick store-response res.cook(connect.sid)\n" + when(c.active, "option httpchk GET /health\ndefault-server check"+when(c.eachSecond, " inter 1s")+"\n")
		process, err := rig.HAProxy.Start(s.dir, config+linesOf("server %s %[1]s", backends))
		return process, nil, err
	}},
	{"nginx sticky learn", rig.Nginx, func(s settings, backends []string, c checks) (*rig.Process, func() error, error) {
		if c.active {
			return nil, nil, nil
		}
		// A variable cannot name a cookie with a dot.
		config := `map $upstream_http_set_cookie $issued { "~connect.sid=([^;]+)" $1; }` + "\n" + `map $http_cookie $sent { "~connect.sid=([^;]+)" $1; }` + "\nupstream app {\n"
		config += linesOf("server %s "+map[bool]string{true: "fail_timeout=10s;", false: "max_fails=0;"}[c.passive], backends)
		process, err := rig.Nginx.Start(s.dir, config+"sticky learn create=$issued lookup=$sent zone=sessions:1m;\n}")
		return process, nil, err
	}},
}

// stumble is one step of the schedule. No backend loses a session in any.
type stumble struct {
	at     time.Duration
	happen func(*storm)
}

const scheduleLength, stormUsers = 75 * time.Second, 90

var schedule = []stumble{
	{3 * time.Second, func(s *storm) { s.stop(2*time.Second, (*rig.SessionApp).Kill, 0) }},
	{8 * time.Second, (*storm).reload},
	{10 * time.Second, func(s *storm) { s.sicken(1, 2*time.Second) }},
	{11 * time.Second, (*storm).reload},
	{16 * time.Second, func(s *storm) { s.stop(3*time.Second, (*rig.SessionApp).Shutdown, 2) }},
	{23 * time.Second, func(s *storm) { s.beRude(12 * time.Second) }},
	{38 * time.Second, func(s *storm) { s.stop(12*time.Second, (*rig.SessionApp).Kill, 0, 1, 2) }},
	{56 * time.Second, func(s *storm) { s.stop(5*time.Second, (*rig.SessionApp).Kill, 1) }},
	{58 * time.Second, (*storm).reload},
	{66 * time.Second, func(s *storm) { s.sicken(0, 3*time.Second) }},
}

// storm is one proxy's run through the schedule.
type storm struct {
	apps   []*rig.SessionApp
	proxy  *rig.Process
	client *http.Client
	// reloadProxy is nil for a peer, whose table would not survive that without further setup.
	reloadProxy func() error
	running     sync.WaitGroup

	mu  sync.Mutex
	err error
	// blackout is when no backend was listening.
	blackout          [2]time.Time
	loggedOut, failed int
	longest           time.Duration
}

func (s *storm) note(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = cmp.Or(s.err, err)
}

// stop takes backends away for a time. They return a moment apart.
func (s *storm) stop(d time.Duration, how func(*rig.SessionApp), apps ...int) {
	if len(apps) == len(s.apps) {
		s.mu.Lock()
		s.blackout = [2]time.Time{time.Now(), time.Now().Add(d)}
		s.mu.Unlock()
	}
	for _, app := range apps {
		how(s.apps[app])
	}
	time.Sleep(d)
	for _, app := range apps {
		s.note(s.apps[app].Start())
		time.Sleep(300 * time.Millisecond)
	}
}

func (s *storm) sicken(app int, d time.Duration) {
	s.apps[app].Sick.Store(true)
	time.Sleep(d)
	s.apps[app].Sick.Store(false)
}

func (s *storm) reload() {
	if s.reloadProxy != nil {
		s.note(s.reloadProxy())
	}
}

// beRude has one user ask again and again for a page that the app drops.
func (s *storm) beRude(d time.Duration) {
	v, err := rig.LogIn(s.client, s.proxy.Address)
	s.note(err)
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(500 * time.Millisecond) {
		v.Get(s.client, s.proxy.Address, "/abort")
	}
}

// browse asks for a page every second, until the user is logged out.
func (s *storm) browse(v *rig.Visitor, end time.Time) {
	for loggedIn := true; loggedIn && time.Now().Before(end); time.Sleep(time.Second) {
		began := time.Now()
		status := v.Get(s.client, s.proxy.Address, "/me").Status
		// Caddy may reset a connection that comes in the instant of a reload, whatever the policy.
		if status == 0 {
			status = v.Get(s.client, s.proxy.Address, "/me").Status
		}
		s.mu.Lock()
		excused := time.Now().After(s.blackout[0]) && time.Now().Before(s.blackout[1])
		loggedIn, s.longest = status != http.StatusUnauthorized, max(s.longest, time.Since(began))
		if !loggedIn {
			s.loggedOut++
		} else if status != http.StatusOK && !excused {
			s.failed++
		}
		s.mu.Unlock()
	}
}

func weather(settings settings, proxy stickyProxy, c checks) (cell string, err error) {
	// Go's client sends a request again if a connection that it has used before is cut.
	s := &storm{client: &http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}}
	var addresses []string
	for range 3 {
		app := rig.NewSessionApp()
		if err := app.Start(); err != nil {
			return "", err
		}
		defer app.Kill()
		s.apps, addresses = append(s.apps, app), append(addresses, app.Address)
	}
	settings.dir, err = os.MkdirTemp(settings.dir, "")
	if err == nil {
		s.proxy, s.reloadProxy, err = proxy.start(settings, addresses, c)
	}
	if err != nil || s.proxy == nil {
		return "", err
	}
	defer s.proxy.Stop()
	users := make([]*rig.Visitor, stormUsers)
	for i := range users {
		if users[i], err = rig.LogIn(s.client, s.proxy.Address); err != nil {
			return "", err
		}
	}
	end := time.Now().Add(scheduleLength)
	for i, v := range users {
		s.running.Go(func() {
			time.Sleep(time.Duration(i) * time.Second / stormUsers)
			s.browse(v, end)
		})
	}
	for _, step := range schedule {
		s.running.Go(func() {
			time.Sleep(step.at)
			step.happen(s)
		})
	}
	s.running.Wait()
	return fmt.Sprintf("%d, %d, %.1f s", s.loggedOut, s.failed, s.longest.Seconds()), s.err
}

// outages runs all proxies at once, each before backends of its own. They mostly wait.
func outages(s settings) error {
	kinds := []checks{{}, {active: true}, {active: true, eachSecond: true}, {passive: true}}
	rows := [][]string{{"", "no checks", "default active checks", "active checks each second", "passive checks"}}
	failures := make([]error, len(stickyProxies)*len(kinds))
	var running sync.WaitGroup
	for i, proxy := range stickyProxies {
		if _, err := proxy.peer.Find(); proxy.peer != "" && err != nil {
			fmt.Printf("\nLeft out: %s, because %v\n", proxy.name, err)
			continue
		}
		row := append([]string{proxy.name}, make([]string, len(kinds))...)
		rows = append(rows, row)
		for k, c := range kinds {
			running.Go(func() {
				cell, err := weather(s, proxy, c)
				if err != nil && strings.Contains(err.Error(), `unknown directive "sticky"`) {
					cell, err = "needs a later nginx, as conda-forge's", nil
				}
				row[1+k], failures[i*len(kinds)+k] = cell, err
			})
			time.Sleep(500 * time.Millisecond)
		}
	}
	running.Wait()
	printTable(fmt.Sprintf("A schedule of faults. Of %d users: logged out; GETs that failed while a backend was up; the longest wait", stormUsers), rows)
	return errors.Join(failures...)
}
