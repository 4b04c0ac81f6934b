package integration

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// cacheTier is the recipe before real Varnishes. Its origin answers with a number that the test can raise.
type cacheTier struct {
	*proxy
	caches           []*rig.Process
	addresses        []string
	origin           *rig.Server
	edition, fetches atomic.Int32
	// While pause is set, the origin waits for it to be closed.
	pause atomic.Pointer[chan struct{}]
}

func startCacheTier(t *testing.T, options string) *cacheTier {
	need(t, string(rig.Varnish))
	tier := &cacheTier{proxy: newProxy(t), addresses: []string{rig.FreeAddress(), rig.FreeAddress(), rig.FreeAddress(), rig.FreeAddress()}}
	origin := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isProbe(r) {
			tier.fetches.Add(1)
		}
		if pause := tier.pause.Load(); pause != nil {
			<-*pause
		}
		w.Header().Set("Cache-Control", "max-age=3600")
		_, _ = fmt.Fprint(w, tier.edition.Load())
	})}
	must(t, origin.Start())
	t.Cleanup(origin.Kill)
	tier.origin = origin
	// The site's own VCL chooses another backend than the default one.
	const own = "vcl 4.1;\nbackend default none;\nbackend origin { .host = %q; }\nsub vcl_recv { set req.backend_hint = origin; }\n"
	vcl := fmt.Sprintf(own, origin.Address) + recipe(t, cachesGuide, "A cache tier", "vcl", tier.addresses[:3])
	for _, address := range tier.addresses {
		cache, err := rig.Varnish.StartAt(address, t.TempDir(), vcl)
		must(t, err)
		t.Cleanup(cache.Stop)
		tier.caches = append(tier.caches, cache)
	}
	site := withOptions(recipe(t, cachesGuide, "A cache tier", "caddyfile", tier.addresses[:3]), options)
	must(t, tier.Start(replaced(t, tier.Caddyfile("", site), "servers {", "servers {\ntrusted_proxies static private_ranges")))
	return tier
}

func (p *proxy) do(method, path string, body io.Reader, headers ...string) int {
	p.t.Helper()
	request, err := http.NewRequest(method, "http://"+p.Site+path, body)
	must(p.t, err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	reply, err := rig.Fetch(p.client, request)
	must(p.t, err)
	return reply.Status
}

// read gets some pages several times each, and counts the stale answers and the origin's fetches.
func (c *cacheTier) read(pages, times int) (stale, fetches int) {
	c.t.Helper()
	before := c.fetches.Load()
	for i := range pages * times {
		if c.where(fmt.Sprint("/page/", i%pages)) != fmt.Sprint(c.edition.Load()) {
			stale++
		}
	}
	return stale, int(c.fetches.Load() - before)
}

func TestCacheRecipePurgesEveryCopy(t *testing.T) {
	t.Parallel()
	c := startCacheTier(t, "replicas 2")
	purge := func(want int) {
		t.Helper()
		c.edition.Add(1)
		for page := range 30 {
			if status := c.do("PURGE", fmt.Sprint("/page/", page), nil); status != want {
				t.Fatalf("a purge got %d, want %d", status, want)
			}
		}
	}
	wantFresh := func(after string) {
		t.Helper()
		if stale, _ := c.read(30, 8); stale > 0 {
			t.Errorf("after %s, %d reads are stale", after, stale)
		}
	}
	c.read(30, 8)
	commands := strings.ReplaceAll(recipe(t, cachesGuide, "A cache tier", "sh", nil), "cache.example.com", c.Site)
	need(t, "curl")
	if c.mustScript(commands) != "200\n200\n" {
		t.Error("the guide's commands do not print 200 each")
	}
	purge(http.StatusOK)
	wantFresh("a purge")

	c.steer("drain", c.addresses[0])
	purge(http.StatusOK)
	c.steer("undrain", c.addresses[0])
	wantFresh("a purge during a drain")

	for _, method := range []string{"PURGE", "BAN"} {
		if status := c.do(method, "/page/1", nil, "X-Forwarded-For", "203.0.113.9", "X-Pattern", "."); status != http.StatusForbidden {
			t.Errorf("a stranger's %s got %d", method, status)
		}
	}
	c.edition.Add(1)
	c.do("BAN", "/", nil, "X-Pattern", "^/page/")
	wantFresh("a ban")
	if status := c.do("BAN", "/", nil, "X-Pattern", "*.jpg"); status != http.StatusBadRequest {
		t.Errorf("a ban with no valid pattern got %d", status)
	}

	c.caches[1].Stop()
	purge(http.StatusBadGateway)
	wantFresh("a purge with a cache down")
	wantIn(t, c.Output(), `"copies failed"`, `"failed":["`+c.addresses[1])
	wantIn(t, c.metrics(), `failed_copies_total{ring="default"} 30`)
}

func TestCacheRecipeSparesTheOrigin(t *testing.T) {
	t.Parallel()
	const pages = 600
	c := startCacheTier(t, "")
	c.read(pages, 1)
	c.reload(recipe(t, cachesGuide, "A cache tier", "caddyfile", c.addresses))
	if _, fetches := c.read(pages, 1); fetches > 0 || memberOf(c.status(), c.addresses[3]).Requests < pages/8 {
		t.Errorf("growth has cost %d fetches, with %+v", fetches, c.status().Members)
	}
	lost := int(memberOf(c.status(), c.addresses[0]).Share * pages)
	c.caches[0].Stop()
	_, first := c.read(pages, 1)
	if _, later := c.read(pages, 1); first < lost/2 || first > 2*lost || later > 0 {
		t.Errorf("the loss of about %d pages has cost %d fetches, and then %d", lost, first, later)
	}
}

func TestCacheRecipeRefillsNoPurgedPageAndOutlivesThePreviousCache(t *testing.T) {
	t.Parallel()
	c := startCacheTier(t, "")
	c.reload(replaced(t, recipe(t, cachesGuide, "A cache tier", "caddyfile", c.addresses), "header_up", "header_down Previous {rp.ring.previous}\nheader_up"))
	var moved []string
	for page := 0; len(moved) < 10; page++ {
		if path := fmt.Sprint("/page/", page); c.get(path).Header.Get("Previous") == c.addresses[0] {
			moved = append(moved, path)
		}
	}
	for round := range 60 {
		path := moved[round%len(moved)]
		edition := fmt.Sprint(c.edition.Add(1))
		atOnce(4, func(i int) {
			if i == 0 {
				c.do([]string{"PURGE", "BAN"}[round%2], path, nil, "X-Pattern", "^"+path+"$")
			}
			for range 5 * min(i, 1) {
				c.get(path)
			}
		})
		if served := c.where(path); served != edition {
			t.Fatalf("after a purge %s is of edition %s, not %s", path, served, edition)
		}
	}
	c.do("BAN", "/", nil, "X-Pattern", ".")
	c.caches[0].Stop()
	for _, path := range moved {
		c.where(path)
	}
}

func TestCacheRecipeLeavesNoStalePageIfEachCacheHasItsOwnHost(t *testing.T) {
	t.Parallel()
	const pages = 40
	c := startCacheTier(t, "")
	const lines = "header_up Host {upstream_hostport}\nheader_down Previous {rp.ring.previous}\nheader_up"
	c.reload(replaced(t, recipe(t, cachesGuide, "A cache tier", "caddyfile", c.addresses), "header_up", lines))
	fills := 0
	for page := range pages {
		if c.get(pagePath(page)).Header.Get("Previous") != "" {
			fills++
		}
	}
	if fills == 0 {
		t.Fatal("no cache has asked another for a page")
	}
	c.edition.Add(1)
	for page := range pages {
		if status := c.do("PURGE", pagePath(page), nil); status != http.StatusOK {
			t.Fatalf("a purge got %d", status)
		}
	}
	if stale, _ := c.read(pages, 1); stale > 0 {
		t.Errorf("%d of %d pages are stale", stale, pages)
	}
}

func TestAVarnishBehindBrowserCachesForAnonymousVisitors(t *testing.T) {
	t.Parallel()
	c := startCacheTier(t, "")
	c.reload(anyWebApp(t, c.addresses[:3]))
	v := &rig.Visitor{Cookies: map[string]string{}}
	// Varnish answers this method itself, with nothing that a cache may store.
	request, _ := http.NewRequest("PURGE", "http://"+c.Site, nil)
	reply, err := rig.Fetch(c.client, request)
	must(t, err)
	cookie, err := http.ParseSetCookie(reply.Header.Get("Set-Cookie"))
	must(t, err)
	v.Cookies[cookie.Name] = cookie.Value
	for range 10 {
		v.Get(c.client, c.Site, "/page")
	}
	if c.fetches.Load() != 1 {
		t.Errorf("%d fetches", c.fetches.Load())
	}
}

func startWebDAV(t *testing.T) (server *rig.Process, folder string) {
	need(t, string(rig.Nginx))
	folder = t.TempDir()
	server, err := rig.StartNginxSite(t.TempDir(), replaced(t, recipe(t, cachesGuide, "A build cache", "nginx", nil), "/var/cache/builds", folder))
	must(t, err)
	t.Cleanup(server.Stop)
	return server, folder
}

func TestBuildCacheRecipeLosesNoEntry(t *testing.T) {
	t.Parallel()
	var servers []*rig.Process
	var a []string
	for range 4 {
		server, _ := startWebDAV(t)
		servers, a = append(servers, server), append(a, server.Address)
	}
	p := startProxy(t, recipe(t, cachesGuide, "A build cache", "caddyfile", a[:3]))
	p.writeSourceFiles()
	p.wantCcacheHits("the first build", 0)
	p.reload(recipe(t, cachesGuide, "A build cache", "caddyfile", a))
	p.wantCcacheHits("after growth", sourceFiles)
	servers[0].Kill()
	p.wantCcacheHits("after a death", sourceFiles)
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestRealUploadOfAGigabyteTakesConstantMemory(t *testing.T) {
	needApps(t)
	const size = 1 << 30
	first, firstFolder := startWebDAV(t)
	second, secondFolder := startWebDAV(t)
	p := startProxy(t, recipe(t, cachesGuide, "A build cache", "caddyfile", []string{first.Address, second.Address}))
	peak := func() (kilobytes int) {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
		must(t, err)
		return decode[int](t, string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	}
	before := peak()
	if status := p.do(http.MethodPut, "/big", io.LimitReader(zeros{}, size)); status != http.StatusCreated || peak()-before > 50_000 {
		t.Errorf("status %d, and %d kB more memory", status, peak()-before)
	}
	t.Logf("%d kB more memory", peak()-before)
	for _, folder := range []string{firstFolder, secondFolder} {
		if file, err := os.Stat(filepath.Join(folder, "big")); err != nil || file.Size() != size {
			t.Errorf("%v, %v", file, err)
		}
	}
}
