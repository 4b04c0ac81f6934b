package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const cachedPages = 60

// startWarmCaches starts the recipe's cache tier and fills it. It returns the cache of each page.
func startWarmCaches(t *testing.T) (*cacheTier, placement) {
	needApps(t)
	t.Parallel()
	c := startCacheTier(t, "")
	site := recipe(t, cachesGuide, "A cache tier", "caddyfile", c.addresses[:3])
	c.reload(replaced(t, site, "header_up", "header_down Cache {upstream_hostport}\nheader_up"))
	return c, c.placePages()
}

func pagePath(page int) string { return fmt.Sprint("/page/", page) }

// cacheOf returns the cache that serves a path, or what went wrong.
func (c *cacheTier) cacheOf(client *http.Client, path string) string {
	reply, err := rig.Get(client, "http://"+c.Site+path)
	if err != nil || reply.Status != http.StatusOK {
		return fmt.Sprint("status ", reply.Status, " ", err)
	}
	return reply.Header.Get("Cache")
}

// placePages returns the cache of each page. It gives up on a page long before a Varnish gives up on its origin.
func (c *cacheTier) placePages() (placed placement) {
	client := &http.Client{Timeout: 10 * time.Second, Transport: c.client.Transport}
	for page := range cachedPages {
		cache := c.cacheOf(client, pagePath(page))
		if !slices.Contains(c.addresses, cache) {
			c.t.Fatalf("%s got %s", pagePath(page), cache)
		}
		placed = append(placed, cache)
	}
	return placed
}

// childOf returns the process that does the work of a varnishd.
func childOf(t *testing.T, manager *rig.Process) int {
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", manager.PID()))
	must(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(children)))
	must(t, err)
	return pid
}

func TestRealFrozenVarnishLosesOnlyItsPages(t *testing.T) {
	c, before := startWarmCaches(t)
	address := c.addresses[0]

	thaw := freeze(t, childOf(t, c.caches[0]))
	start := time.Now()
	hung := inBackground(func() string { return c.cacheOf(c.client, pagePath(slices.Index(before, address))) })
	c.awaitEjection(address, silent)
	logTime(t, start, "ejected")
	start = time.Now()
	wantOnlyMoved(t, before, c.placePages(), address)
	logTime(t, start, "all pages were served")

	thaw()
	start = time.Now()
	eventually(t, "all pages have returned", func() bool { return slices.Equal(before, c.placePages()) })
	logTime(t, start, "all pages returned")
	if served := hung(); served != address {
		t.Errorf("the request that was already sent got %s", served)
	}
	c.wantEjected(address)
}

// missesOn returns paths that belong to a cache and are not in it.
func (c *cacheTier) missesOn(cache string, count int) (paths []string) {
	for i := 0; len(paths) < count; i++ {
		if path := fmt.Sprint("/miss/", i); c.cacheOf(c.client, path) == cache {
			c.do("PURGE", path, nil)
			paths = append(paths, path)
		}
	}
	return paths
}

func TestRealVarnishesServeWhatTheyHaveWhileTheOriginRefuses(t *testing.T) {
	c, before := startWarmCaches(t)
	misses := c.missesOn(c.addresses[0], 10)

	c.origin.Kill()
	for end := time.Now().Add(pastAnyVerdict); time.Now().Before(end); time.Sleep(250 * time.Millisecond) {
		for _, path := range misses {
			if status := c.get(path).Status; status != http.StatusServiceUnavailable {
				t.Fatalf("a miss got %d", status)
			}
		}
		wantSame(t, before, c.placePages())
	}
	c.wantEjected()
}

// countProbes restarts the origin with a count of the probes that reach it.
func (c *cacheTier) countProbes() *atomic.Int32 {
	var probes atomic.Int32
	c.origin.Kill()
	serve := c.origin.Handler
	c.origin.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if isProbe(r) {
			probes.Add(1)
		}
		serve.ServeHTTP(w, r)
	})
	must(c.t, c.origin.Start())
	return &probes
}

func TestRealVarnishesServeWhatTheyHaveWhileTheOriginHangs(t *testing.T) {
	needApps(t)
	t.Parallel()
	for _, load := range []struct {
		name   string
		misses int
		// quiet is the time from the first probe to the first hit. Until then the cache looks just like a frozen one, and at first like an overloaded one.
		quiet time.Duration
	}{
		{"one miss and later hits", 1, pastAnyVerdict - suspicionDelay},
		{"many misses and later hits", 40, pastAnyVerdict - suspicionDelay},
		{"many misses and early hits", 40, 2 * time.Second},
	} {
		t.Run(load.name, func(t *testing.T) {
			c, before := startWarmCaches(t)
			probes := c.countProbes()
			paths := c.missesOn(c.addresses[0], load.misses)
			pause := make(chan struct{})
			resume := sync.OnceFunc(func() { close(pause) })
			t.Cleanup(resume)

			c.pause.Store(&pause)
			fetched, probed := int(c.fetches.Load()), probes.Load()
			var results []func() string
			for _, path := range paths {
				results = append(results, inBackground(func() string { return c.cacheOf(c.client, path) }))
			}
			eventually(t, "the origin has all misses", func() bool { return int(c.fetches.Load()) >= fetched+len(paths) })
			eventually(t, "the origin has a probe", func() bool { return probes.Load() > probed })
			time.Sleep(load.quiet)
			for range 10 {
				wantSame(t, before, c.placePages())
				time.Sleep(250 * time.Millisecond)
			}

			resume()
			for _, result := range results {
				if cache := result(); !slices.Contains(c.addresses, cache) {
					t.Errorf("a miss got %s", cache)
				}
			}
			c.wantEjected()
		})
	}
}

// The frozen cache is not this entry's owner, so all that it gets is the ring's copy of the write.
func TestRealFrozenBuildCacheIsFoundByACopy(t *testing.T) {
	needApps(t)
	t.Parallel()
	frozen, _ := startWebDAV(t)
	owner, _ := startWebDAV(t)
	p := startProxy(t, recipe(t, cachesGuide, "A build cache", "caddyfile", []string{frozen.Address, owner.Address}))
	var path string
	for i := 0; path == "" || decode[report.Lookup](t, p.ring("lookup", "--json", path)).Owner != owner.Address; i++ {
		path = fmt.Sprint("/entry", i)
	}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://"+p.Site+path, strings.NewReader("entry"))
	must(t, err)

	freeze(t, frozen.PID())
	start := time.Now()
	go func() { _, _ = rig.Fetch(p.client, request) }()
	p.awaitEjection(frozen.Address, silent)
	logTime(t, start, "ejected")
}

func TestRealFrozenBuildCacheHoldsUpOnlyTheFirstFiles(t *testing.T) {
	needApps(t)
	t.Parallel()
	ccache, compiler := need(t, "ccache"), need(t, "gcc")
	need(t, string(rig.Nginx))
	var servers []*rig.Process
	var a, accessLogs []string
	for range 3 {
		accessLog := filepath.Join(t.TempDir(), "access.log")
		site := replaced(t, recipe(t, cachesGuide, "A build cache", "nginx", nil), "/var/cache/builds", t.TempDir())
		server, err := rig.StartNginxSite(t.TempDir(), "access_log "+accessLog+";\n"+site)
		must(t, err)
		t.Cleanup(server.Stop)
		servers = append(servers, server)
		a = append(a, server.Address)
		accessLogs = append(accessLogs, accessLog)
	}
	p := startProxy(t, recipe(t, cachesGuide, "A build cache", "caddyfile", a))
	const files = 20
	for i := range files {
		p.file(fmt.Sprint(i, ".c"), fmt.Sprintf("int f(void) { return %d; }\n", i))
	}
	// Each build is on a new machine. Each project has its own folder in the caches, so its first build is cold.
	commands := func(project string) string {
		return fmt.Sprintf("export CCACHE_REMOTE_STORAGE=http://%s/%s CCACHE_DIR=%s\n", p.Site, project, t.TempDir()) +
			fmt.Sprintf("for file in *.c; do %s %s -c $file; done\n%[1]s --print-stats", ccache, compiler)
	}
	build := func(project string) (stats string) {
		defer logTime(t, time.Now(), fmt.Sprintf("the build %q ended", project))
		return p.mustScript(commands(project))
	}
	const noError, noTimeout, noMiss = "remote_storage_error\t0\n", "remote_storage_timeout\t0\n", "\ncache_miss\t0\n"
	wantIn(t, build("before"), noError, noTimeout)

	thaw := freeze(t, servers[0].PID())
	start := time.Now()
	during := inBackground(func() error {
		_, err := p.script(commands("during"))
		return err
	})
	p.awaitEjection(a[0], silent)
	logTime(t, start, "ejected")
	must(t, during())
	logTime(t, start, "the build that met the frozen cache ended")
	wantIn(t, build("after"), noError, noTimeout)
	wantIn(t, build("after"), noError, noTimeout, noMiss)
	wantIn(t, build("before"), noError, noTimeout, noMiss)

	thaw()
	p.awaitVerdict(a[0], noVerdict)
	// nginx takes connections in order, so it has then logged all that reached it while it was frozen.
	_, err := rig.Get(rig.NewClient(), "http://"+a[0])
	must(t, err)
	requests, err := os.ReadFile(accessLogs[0])
	must(t, err)
	wantIn(t, string(requests), " /during/")
	if count := strings.Count(string(requests), " /after/"); count > 0 {
		t.Errorf("%d requests went to the cache after its ejection", count)
	}
	p.wantEjected(a[0])
}
