package integration

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// busyApp is an app with logins. A request for /busy puts a file "busy-PID" in the app's folder,
// and then keeps its worker until a file "release" is there.
type busyApp struct {
	start   func(address, folder string)
	site    func(upstreams []string) string
	workers int
	// busyFor is how long all workers of one backend stay busy.
	busyFor time.Duration
}

func TestRealGunicornWithItsOneWorkerBusyKeepsItsUsers(t *testing.T) {
	needApps(t)
	t.Parallel()
	program := need(t, "gunicorn")
	keepsItsUsers(t, busyApp{
		start: func(address, folder string) {
			// By default gunicorn kills a worker that is busy for 30 seconds.
			cmd := exec.Command(program, "--bind", address, "--workers", "1", "--timeout", "300", "--chdir", "apps/python", "app")
			cmd.Env = append(os.Environ(), "BACKEND="+address, "FOLDER="+folder, "PYTHONDONTWRITEBYTECODE=1")
			run(t, cmd, address)
		},
		site:    func(upstreams []string) string { return anyWebApp(t, upstreams) },
		workers: 1,
		busyFor: 45 * time.Second,
	})
}

func TestRealPHPWithAllChildrenBusyKeepsItsUsers(t *testing.T) {
	needApps(t)
	t.Parallel()
	keepsItsUsers(t, busyApp{
		start:   func(address, folder string) { startPHP(t, address, folder) },
		site:    func(upstreams []string) string { return phpSite(t, upstreams) },
		workers: phpChildren,
		busyFor: 20 * time.Second,
	})
}

func phpSite(t *testing.T, upstreams []string) string {
	root, err := filepath.Abs("apps/php")
	must(t, err)
	return replaced(t, recipe(t, webAppsPage, "PHP", "caddyfile", upstreams), "{$SITE_ROOT:/srv/www}", `"`+root+`"`)
}

// php-fpm itself answers a request that names no script. So a probe finds a broken app only if it runs index.php.
func TestRealPHPThatAnswers500ToEverythingIsEjected(t *testing.T) {
	needApps(t)
	t.Parallel()
	a := []string{rig.FreeAddress(), rig.FreeAddress(), rig.FreeAddress()}
	folder := t.TempDir()
	startPHP(t, a[0], folder)
	startPHP(t, a[1], t.TempDir())
	startPHP(t, a[2], t.TempDir())
	p := startProxy(t, phpSite(t, a))
	its, others := usersOf(a[0], p.logIn(60))

	must(t, os.WriteFile(filepath.Join(folder, "broken"), nil, 0o600))
	start := time.Now()
	p.entrance().want(http.StatusInternalServerError, its[:1], "/")
	p.awaitEjection(a[0], failing)
	logTime(t, start, "ejected")
	p.wantNewcomersToAvoid(a[0])
	p.wantLoggedIn(others)
}

func TestRealNodeWithABlockedEventLoopKeepsItsUsers(t *testing.T) {
	needApps(t)
	t.Parallel()
	keepsItsUsers(t, busyApp{
		start: func(address, folder string) {
			runApp(t, exec.Command(need(t, "node"), "apps/blocking.js", portOfAddress(address), folder), address)
		},
		site:    func(upstreams []string) string { return anyWebApp(t, upstreams) },
		workers: 1,
		busyFor: 20 * time.Second,
	})
}

// keepsItsUsers has some users take all workers of one backend, for longer than hold. Newcomers must avoid it
// meanwhile. Its own users must wait, be served in the end, and stay logged in.
func keepsItsUsers(t *testing.T, app busyApp) {
	a := []string{rig.FreeAddress(), rig.FreeAddress(), rig.FreeAddress()}
	folder := t.TempDir()
	app.start(a[0], folder)
	app.start(a[1], t.TempDir())
	app.start(a[2], t.TempDir())
	// A server may listen before its workers have started, which would be a silence of its own.
	for _, address := range a {
		_, _ = rig.Get(rig.NewClient(), "http://"+address)
	}
	p := startProxy(t, app.site(a))
	release := func() { must(t, os.WriteFile(filepath.Join(folder, "release"), nil, 0o600)) }
	t.Cleanup(release)

	const waiting = 6
	var its, others []visitor
	eventually(t, "the backend has enough users", func() bool {
		its, others = usersOf(a[0], slices.Concat(its, others, p.logIn(10)))
		return len(its) >= app.workers+waiting
	})
	var requests []func() rig.Reply
	request := func(user visitor, path string) {
		requests = append(requests, inBackground(func() rig.Reply { return user.Get(p.client, p.Site, path) }))
	}

	start := time.Now()
	for _, user := range its[:app.workers] {
		request(user, "/busy")
	}
	eventually(t, "all workers are busy", func() bool {
		busy, _ := filepath.Glob(filepath.Join(folder, "busy-*"))
		return len(busy) == app.workers
	})
	p.awaitEjection(a[0], silent)
	logTime(t, start, "ejected")
	for _, user := range its[app.workers:][:waiting] {
		request(user, "/me")
		p.wantNewcomersToAvoid(a[0])
		p.wantLoggedIn(others)
		time.Sleep(time.Until(start.Add(app.busyFor)) / time.Duration(app.workers+waiting+1-len(requests)))
	}

	release()
	start = time.Now()
	for _, result := range requests {
		if reply := result(); reply.Status != http.StatusOK {
			t.Errorf("a user of the busy backend got %d from %.200s", reply.Status, reply.Body)
		}
	}
	eventually(t, "the backend takes newcomers again", func() bool { return p.logIn(1)[0].Backend == a[0] })
	logTime(t, start, "it took newcomers again")
	p.wantNoPinMoved(slices.Concat(its, others))
	p.wantEjected(a[0])
}
