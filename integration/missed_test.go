package integration

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// purgeWithOneAway changes every page and purges it, half of them by a ban. It returns the time of each purge.
func (c *cacheTier) purgeWithOneAway() (times []time.Duration) {
	c.edition.Add(1)
	for page := range cachedPages {
		request, err := http.NewRequest([]string{"PURGE", "BAN"}[page%2], "http://"+c.Site+pagePath(page), nil)
		must(c.t, err)
		request.Header.Set("X-Pattern", "^"+pagePath(page)+"$")
		began := time.Now()
		reply, err := rig.Fetch(c.client, request)
		must(c.t, err)
		times = append(times, time.Since(began))
		if reply.Status != http.StatusBadGateway || reply.Body != "1 of 3 backends have failed.\n" {
			c.t.Fatalf("a purge got %d %q", reply.Status, reply.Body)
		}
	}
	return times
}

// wantFreshReturn reads all pages, over and over, until they are on their caches again.
func (c *cacheTier) wantFreshReturn(before placement) {
	defer logTime(c.t, time.Now(), "all pages returned")
	eventually(c.t, "all pages have returned", func() bool {
		hasReturned := slices.Equal(before, c.placePages())
		if stale, _ := c.read(cachedPages, 1); stale > 0 {
			c.t.Fatalf("%d of %d pages are stale", stale, cachedPages)
		}
		return hasReturned
	})
	c.awaitLog("upstream is no longer behind", "")
}

func TestRealVarnishThatWasFrozenDuringPurgesServesNoStalePage(t *testing.T) {
	c, before := startWarmCaches(t)
	thaw := freeze(t, childOf(t, c.caches[0]))
	times := c.purgeWithOneAway()
	t.Logf("the first purge took %v, and the others %v at most", times[0], slices.Max(times[1:]))
	// No later purge was sent to it, and so none has waited for it.
	wantIn(t, c.Output(), c.addresses[0]+": it is known to be away")
	if lost := memberOf(c.status(), c.addresses[0]).Errors.Cut; lost != 1 {
		t.Errorf("%d purges have waited for the frozen cache, want 1", lost)
	}
	c.awaitLog("upstream has missed broadcasts", "")
	status, _, _ := c.try("", "ring", "status")
	wantIn(t, status, "unhealthy, silent, behind")

	thaw()
	c.wantFreshReturn(before)
}

// A Varnish that restarts is empty, so this one is cut off by stopping an nginx that only passes requests on to it.
func TestRealVarnishThatWasCutOffDuringPurgesServesNoStalePage(t *testing.T) {
	needApps(t)
	need(t, string(rig.Nginx))
	t.Parallel()
	c := startCacheTier(t, "")
	varnish := c.addresses[0]
	c.addresses[0] = rig.FreeAddress()
	link := "location / { proxy_pass http://" + varnish + "; proxy_set_header Host $http_host; }"
	way := startNginxAt(t, c.addresses[0], link)
	site := replaced(t, recipe(t, cachesGuide, "A cache tier", "caddyfile", c.addresses[:3]), "header_up", "header_down Cache {upstream_hostport}\nheader_up")
	c.reload(site)
	before := c.placePages()

	way.Kill()
	c.purgeWithOneAway()
	c.awaitLog("upstream has missed broadcasts", "")
	c.reload(site + "\nheader Reloaded yes")
	startNginxAt(t, c.addresses[0], link)
	c.wantFreshReturn(before)
}

func startNginxAt(t *testing.T, address, lines string) *rig.Process {
	server, err := rig.StartNginxAt(address, t.TempDir(), "", lines)
	must(t, err)
	t.Cleanup(server.Stop)
	return server
}

func TestBuildCacheRecipeFindsNoEntryThatWasDeletedWhileItsBackendWasDown(t *testing.T) {
	t.Parallel()
	first, folder := startWebDAV(t)
	second, _ := startWebDAV(t)
	p := startProxy(t, recipe(t, cachesGuide, "A build cache", "caddyfile", []string{first.Address, second.Address}))
	wantEach := func(method string, status int) {
		t.Helper()
		for i := range 20 {
			if got := p.do(method, fmt.Sprint("/", i), strings.NewReader(map[string]string{http.MethodPut: "entry"}[method])); got != status {
				t.Fatalf("%s of entry %d got %d, want %d", method, i, got, status)
			}
		}
	}
	wantEach(http.MethodPut, http.StatusCreated)
	first.Kill()
	wantEach(http.MethodDelete, http.StatusBadGateway)
	startNginxAt(t, first.Address, replaced(t, recipe(t, cachesGuide, "A build cache", "nginx", nil), "/var/cache/builds", folder))
	eventually(t, "the backend is back", func() bool {
		isBack := memberOf(p.status(), first.Address).State == "up"
		wantEach(http.MethodGet, http.StatusNotFound)
		return isBack
	})
	if left, err := os.ReadDir(folder); err != nil || len(left) > 0 {
		t.Errorf("the backend still has %v, %v", left, err)
	}
}

// startBuildCaches starts so many nginx servers, and returns their addresses and folders.
func startBuildCaches(t *testing.T, count int) (addresses, folders []string) {
	for range count {
		server, folder := startWebDAV(t)
		addresses = append(addresses, server.Address)
		folders = append(folders, folder)
	}
	return addresses, folders
}

const sourceFiles = 20

func (p *proxy) writeSourceFiles() {
	for i := range sourceFiles {
		p.file(fmt.Sprint(i, ".c"), fmt.Sprintf("int f(void) { return %d; }\n", i))
	}
}

// wantCcacheHits builds on a new machine, which has an empty cache of its own.
func (p *proxy) wantCcacheHits(step string, hits int) {
	p.t.Helper()
	ccache, compiler := need(p.t, "ccache"), need(p.t, "gcc")
	output := p.mustScript(replaced(p.t, recipe(p.t, cachesGuide, "A build cache", "sh", nil), "cache.example.com", p.Site) +
		fmt.Sprintf("export CCACHE_DIR=%s\nfor file in *.c; do %s %s -c $file; done\n%[2]s --print-stats", p.t.TempDir(), ccache, compiler))
	if !strings.Contains(output, fmt.Sprintf("\ncache_miss\t%d\n", sourceFiles-hits)) || !strings.Contains(output, "remote_storage_error\t0") {
		p.t.Errorf("%s: want %d hits in\n%s", step, hits, output)
	}
}

func TestBuildCacheRecipeLosesNoEntryWhileItsMachinesAreReplaced(t *testing.T) {
	t.Parallel()
	a, folders := startBuildCaches(t, 6)
	p := startProxy(t, recipe(t, cachesGuide, "A build cache", "caddyfile", a[:3]))
	p.writeSourceFiles()
	p.wantCcacheHits("the first build", 0)
	p.ring("drain", a[0], a[1])
	p.wantCcacheHits("with two of three drained", sourceFiles)

	p.reload(recipe(t, cachesGuide, "A build cache", "caddyfile", a))
	p.ring("drain", a[0], a[1], a[2])
	p.wantCcacheHits("with all old machines drained", sourceFiles)
	for _, from := range folders[:3] {
		for _, to := range folders[3:] {
			p.mustScript(fmt.Sprintf("cp -R '%s/.' '%s'", from, to))
		}
	}
	p.reload(recipe(t, cachesGuide, "A build cache", "caddyfile", a[3:]))
	p.wantCcacheHits("with only new machines", sourceFiles)
}

func TestRealSccacheFindsWhatAnotherBuilderHasStored(t *testing.T) {
	needApps(t)
	t.Parallel()
	sccache, compiler := need(t, "sccache"), need(t, "gcc")
	a, _ := startBuildCaches(t, 3)
	p := startProxy(t, recipe(t, cachesGuide, "sccache", "caddyfile", nil)+recipe(t, cachesGuide, "A build cache", "caddyfile", a))
	p.writeSourceFiles()
	for _, hits := range []int{0, sourceFiles} {
		_, port, _ := net.SplitHostPort(rig.FreeAddress())
		output := p.mustScript(replaced(t, recipe(t, cachesGuide, "sccache", "sh", nil), "cache.example.com", p.Site) +
			fmt.Sprintf("export SCCACHE_SERVER_PORT=%s SCCACHE_CONF=%s\n", port, filepath.Join(t.TempDir(), "none")) +
			fmt.Sprintf("trap '%s --stop-server' EXIT\nfor file in *.c; do %[1]s %s -c $file; done", sccache, compiler))
		stats := strings.Join(strings.Fields(output), " ")
		wantIn(t, stats, fmt.Sprintf("Cache hits %d ", hits), "Cache write errors 0 ", "Cache location webdav")
	}
}

// purgeLog is a cache that only notes the header Site of each purge.
type purgeLog struct {
	rig.Server
	mu    sync.Mutex
	sites []string
}

func startPurgeLog(t *testing.T) *purgeLog {
	l := new(purgeLog)
	l.Address = rig.FreeAddress()
	l.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if r.Method == "PURGE" {
			l.sites = append(l.sites, r.Header.Get("Site"))
		}
		_, _ = fmt.Fprint(w, l.Address, " has had ", l.sites)
	})
	must(t, l.Start())
	t.Cleanup(l.Kill)
	return l
}

// awaitAnswer reads through the ring until the cache answers, which it must first do with these purges behind it.
func (l *purgeLog) awaitAnswer(p *proxy, sites string) {
	p.t.Helper()
	page := 0
	eventually(p.t, "the cache answers", func() bool {
		page++
		had, isOurs := strings.CutPrefix(p.where(pagePath(page)), l.Address+" has had ")
		if isOurs && had != sites {
			p.t.Fatalf("the cache has answered after the purges %s, want %s", had, sites)
		}
		return isOurs
	})
}

func TestAMissedBroadcastGetsTheHeadersOfItsOwnProxy(t *testing.T) {
	t.Parallel()
	away, other := startPurgeLog(t), startPurgeLog(t)
	proxyFor := func(site string) string {
		return fmt.Sprintf("reverse_proxy /%s/* %s %s {\nlb_policy consistent_ring uri {\nname pages\nbroadcast PURGE\n}\nheader_up Site %[1]s\n}\n",
			site, away.Address, other.Address)
	}
	p := startProxy(t, proxyFor("page")+proxyFor("news"))
	away.Kill()
	p.do("PURGE", "/news/1", nil)
	p.do("PURGE", "/page/1", nil)
	p.reload(proxyFor("news") + proxyFor("page") + "header Reloaded yes")
	must(t, away.Start())
	away.awaitAnswer(p, "[news page]")
}

func TestACacheThatLeavesDNSWhileItIsDownCatchesUp(t *testing.T) {
	t.Parallel()
	away, other, names := startPurgeLog(t), startPurgeLog(t), startResolver(t)
	listed := []string{away.Address, other.Address}
	names.set("app.test", listed...)
	p := startProxy(t, names.dynamic(recipe(t, cachesGuide, "A cache tier", "caddyfile", listed), listed))
	away.awaitAnswer(p, "[]")

	away.Kill()
	if status := p.do("PURGE", "/page", nil, "Site", "listed"); status != http.StatusBadGateway {
		t.Errorf("a purge beside a cache that is down got %d", status)
	}
	names.set("app.test", other.Address)
	p.awaitMembers(other.Address)
	if status := p.do("PURGE", "/page", nil, "Site", "unlisted"); status != http.StatusOK {
		t.Errorf("a purge after it has left DNS got %d", status)
	}
	must(t, away.Start())
	names.set("app.test", listed...)
	away.awaitAnswer(p, "[listed unlisted]")
}
