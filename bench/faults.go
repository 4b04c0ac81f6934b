package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const (
	// A run is calm, then has its fault, and then goes on for long enough to see the keys return.
	calmTime     = 2 * time.Second
	faultTime    = 20 * time.Second
	recoveryTime = 12 * time.Second
	// clientTimeout is how long a client waits before it gives up.
	clientTimeout = 5 * time.Second

	faultBackends = 3
	// Each backend owns this many keys of ordinary users, and of the abusive client.
	userKeys   = 10
	abuserKeys = 40
	// abuseInterval is the time between the abusive client's requests.
	abuseInterval = 50 * time.Millisecond
	// victim is the backend that breaks, or that the abusive client aims at.
	victim = 0
)

// fault is one column of the table.
type fault struct {
	name string
	// breaksVictim is set if the victim's keys are right to leave it.
	breaksVictim bool
	// happen returns when the fault is over.
	happen func(*faultRun) error
}

var faultKinds = []fault{
	{"one freezes", true, (*faultRun).freeze},
	{"one dies behind nginx", true, (*faultRun).killApp},
	{"a client abuses one", false, (*faultRun).abuseVictim},
	{"a client abuses all", false, (*faultRun).abuseAll},
}

// frontedApp is a backend: an nginx process that passes requests on to an app.
type frontedApp struct {
	app   *rig.Server
	nginx *rig.Process
}

// startFrontedApp starts a backend that answers with its number. It fails /fail, closes the connection
// for /drop, and never answers /hang.
func startFrontedApp(dir string, number int) (*frontedApp, error) {
	pages := http.NewServeMux()
	pages.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, strconv.Itoa(number)) })
	pages.HandleFunc("/fail", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) })
	pages.HandleFunc("/hang", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	dir, err := os.MkdirTemp(dir, "")
	if err != nil {
		return nil, err
	}
	app := &rig.Server{Address: rig.FreeAddress(), Handler: pages}
	if err := app.Start(); err != nil {
		return nil, err
	}
	nginx, err := rig.StartNginxSite(dir, "location /drop { return 444; }\nlocation / { proxy_pass http://"+app.Address+"; }")
	if err != nil {
		app.Kill()
		return nil, err
	}
	return &frontedApp{app, nginx}, nil
}

func (b *frontedApp) stop() {
	b.nginx.Kill()
	b.app.Kill()
}

// faultRun is one proxy's run through one fault.
type faultRun struct {
	backends []*frontedApp
	proxy    *rig.Process
	// keys has each backend's own: first the users', then the abusive client's.
	keys     [faultBackends][]string
	requests sync.WaitGroup

	mu    sync.Mutex
	loads []pageLoad
}

// pageLoad is one request of an ordinary user.
type pageLoad struct {
	key   string
	owner int
	began time.Time
	// servedBy is noBackend if the request failed.
	servedBy int
}

const noBackend = -1

// ask returns the backend that has served a request in time, or noBackend.
func (r *faultRun) ask(path string, timeout time.Duration, headers ...string) int {
	// Go's client sends a request again if a connection that it has used before is cut.
	client := &http.Client{Timeout: timeout, Transport: &http.Transport{DisableKeepAlives: true}}
	reply, err := rig.Get(client, "http://"+r.proxy.Address+path, headers...)
	if err != nil || reply.Status != http.StatusOK {
		return noBackend
	}
	number, err := strconv.Atoi(reply.Body)
	if err != nil {
		return noBackend
	}
	return number
}

// findKeys gives every backend equally many, so that a fault meets as many users under each proxy's hash.
func (r *faultRun) findKeys() error {
	const wanted = userKeys + abuserKeys
	for i := range 20 * wanted {
		key := fmt.Sprint("key-", i)
		owner := r.ask("/page", clientTimeout, "X-Key", key)
		if owner == noBackend {
			return errors.New("a request failed before the fault")
		}
		if len(r.keys[owner]) < wanted {
			r.keys[owner] = append(r.keys[owner], key)
		}
		if len(slices.Concat(r.keys[:]...)) == faultBackends*wanted {
			return nil
		}
	}
	return errors.New("a backend gets hardly any keys")
}

func (r *faultRun) freeze() error {
	nginx := r.backends[victim].nginx
	nginx.Signal(syscall.SIGSTOP)
	time.Sleep(faultTime)
	nginx.Signal(syscall.SIGCONT)
	return nil
}

func (r *faultRun) killApp() error {
	app := r.backends[victim].app
	app.Kill()
	time.Sleep(faultTime)
	return app.Start()
}

func (r *faultRun) abuseVictim() error {
	r.abuse(r.keys[victim][userKeys:])
	return nil
}

func (r *faultRun) abuseAll() error {
	var keys []string
	for i := range abuserKeys {
		for _, own := range r.keys {
			keys = append(keys, own[userKeys+i])
		}
	}
	r.abuse(keys)
	return nil
}

// abuse sends requests that no backend would serve, under each of the keys in turn and under many hosts.
func (r *faultRun) abuse(keys []string) {
	kinds := []struct {
		path    string
		timeout time.Duration
	}{
		{"/hang", clientTimeout},
		{"/hang", 200 * time.Millisecond},
		{"/fail", clientTimeout},
		{"/drop", clientTimeout},
	}
	start := time.Now()
	for i := range int(faultTime / abuseInterval) {
		kind := kinds[i%len(kinds)]
		r.requests.Go(func() {
			r.ask(kind.path, kind.timeout, "X-Key", keys[i%len(keys)], "Host", fmt.Sprintf("host-%d.test", i))
		})
		time.Sleep(time.Until(start.Add(time.Duration(i+1) * abuseInterval)))
	}
}

// loadPages has every user ask for a page each second, whether or not the last has come.
func (r *faultRun) loadPages(length time.Duration) {
	const interval = time.Second / (faultBackends * userKeys)
	start := time.Now()
	for i := range int(length / interval) {
		owner := i % faultBackends
		v := pageLoad{key: r.keys[owner][i/faultBackends%userKeys], owner: owner, began: time.Now()}
		r.requests.Go(func() {
			v.servedBy = r.ask("/page", clientTimeout, "X-Key", v.key)
			r.mu.Lock()
			defer r.mu.Unlock()
			r.loads = append(r.loads, v)
		})
		time.Sleep(time.Until(start.Add(time.Duration(i+1) * interval)))
	}
}

// harm is what a fault has done to ordinary users.
type harm struct {
	failed int
	// needlessMoves counts the keys that have left a backend with which nothing was wrong.
	needlessMoves int
	// returnTime is how long after the fault a request of a broken backend still went elsewhere.
	returnTime time.Duration
}

func harmOf(loads []pageLoad, f fault, faultEnd time.Time) (h harm) {
	moved := map[string]bool{}
	for _, v := range loads {
		switch {
		case v.servedBy == v.owner:
		case v.servedBy == noBackend:
			h.failed++
		case f.breaksVictim && v.owner == victim:
			h.returnTime = max(h.returnTime, v.began.Sub(faultEnd))
		default:
			moved[v.key] = true
		}
	}
	h.needlessMoves = len(moved)
	return h
}

// runFault puts a fresh proxy before fresh backends, and returns its cell of the table.
func runFault(s settings, proxy checkedProxy, f fault) (cell string, err error) {
	if s.dir, err = os.MkdirTemp(s.dir, ""); err != nil {
		return "", err
	}
	r := new(faultRun)
	var addresses []string
	for number := range faultBackends {
		b, err := startFrontedApp(s.dir, number)
		if err != nil {
			return "", err
		}
		defer b.stop()
		r.backends = append(r.backends, b)
		addresses = append(addresses, b.nginx.Address)
	}
	if r.proxy, err = proxy.start(s, addresses); err != nil {
		return "", err
	}
	defer r.proxy.Stop()
	if err := r.findKeys(); err != nil {
		return "", err
	}

	r.requests.Go(func() { r.loadPages(calmTime + faultTime + recoveryTime) })
	time.Sleep(calmTime)
	err = f.happen(r)
	faultEnd := time.Now()
	r.requests.Wait()

	h := harmOf(r.loads, f, faultEnd)
	cell = fmt.Sprintf("%d, %d", h.failed, h.needlessMoves)
	return cell + when(f.breaksVictim, fmt.Sprintf(", %.1f s", h.returnTime.Seconds())), err
}

// faults takes one fault after another. All proxies meet it side by side, each before backends of its own.
func faults(s settings) error {
	if _, err := rig.Nginx.Find(); err != nil {
		fmt.Printf("\nLeft out: the part faults, because %v\n", err)
		return nil
	}
	var proxies []checkedProxy
	rows := [][]string{{""}}
	for _, proxy := range checkedProxies {
		if _, err := proxy.peer.Find(); proxy.peer != "" && err != nil {
			fmt.Printf("\nLeft out: %s, because %v\n", proxy.name, err)
			continue
		}
		proxies = append(proxies, proxy)
		rows = append(rows, []string{proxy.name})
	}
	for _, f := range faultKinds {
		progress.Println(f.name)
		rows[0] = append(rows[0], f.name)
		failures := make([]error, len(proxies))
		var running sync.WaitGroup
		for i, proxy := range proxies {
			running.Go(func() {
				cell, err := runFault(s, proxy, f)
				if err != nil {
					failures[i] = fmt.Errorf("%s: %w", proxy.name, err)
				}
				rows[1+i] = append(rows[1+i], cell)
			})
			time.Sleep(300 * time.Millisecond)
		}
		running.Wait()
		if err := errors.Join(failures...); err != nil {
			return err
		}
	}
	printTable("A backend breaks or is abused: failed requests; keys moved needlessly; time until its keys are back", rows)
	return nil
}
