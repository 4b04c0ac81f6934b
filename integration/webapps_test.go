package integration

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func run(t *testing.T, cmd *exec.Cmd, address string) *rig.Process {
	t.Helper()
	process, err := rig.Run(cmd, address)
	must(t, err)
	t.Cleanup(process.Stop)
	return process
}

// phpProgram is Debian's name for it, which has the version.
func phpProgram(t *testing.T) string {
	if found, _ := filepath.Glob("/usr/sbin/php-fpm*"); found != nil {
		return found[0]
	}
	return need(t, "php-fpm")
}

const phpChildren = 4

func startPHP(t *testing.T, address, folder string) *rig.Process {
	config := filepath.Join(folder, "pool.conf")
	must(t, os.WriteFile(config, fmt.Appendf(nil,
		"[global]\nerror_log = %s/log\n[www]\nlisten = %s\npm = static\npm.max_children = %[3]d\nenv[BACKEND] = %[2]s\nphp_value[session.save_path] = %[1]s\n", folder, address, phpChildren), 0o600))
	return run(t, exec.Command(phpProgram(t), "--nodaemonize", "--allow-to-run-as-root", "--fpm-config", config), address)
}

func TestRealPHP(t *testing.T) {
	needApps(t)
	root, err := filepath.Abs("apps/php")
	must(t, err)
	for _, source := range []string{"browser", "cookie PHPSESSID"} {
		t.Run(source, func(t *testing.T) {
			a, folder := []string{rig.FreeAddress(), rig.FreeAddress(), rig.FreeAddress()}, t.TempDir()
			first := startPHP(t, a[0], folder)
			startPHP(t, a[1], t.TempDir())
			startPHP(t, a[2], t.TempDir())
			site := func(upstreams []string) string {
				text := recipe(t, webAppsPage, "PHP", "caddyfile", upstreams)
				if source == "browser" {
					return text
				}
				return replaced(t, replaced(t, text, "browser", source), "secret {env.RING_SECRET}", "pin")
			}
			p := newProxy(t)
			p.Program, p.Env = *builtCaddy, append(p.Env, "SITE_ROOT="+root)
			visitors := p.start(site(a[:2])).logIn(40)
			p.reload(site(a))
			its, others := usersOf(a[0], append(visitors, p.logIn(30)...))
			s := shop{proxy: p, entrance: p.entrance(), t: t, app: &rig.SessionApp{Server: rig.Server{Address: a[0]}}, its: its, others: others}

			first.Stop()
			s.wantAllServed(s.whileWaiting(func() { startPHP(t, a[0], folder) }))
			for user := range slices.Chunk(its[:5], 1) {
				s.want(http.StatusBadGateway, user, "/crash")
			}
			s.wantNobodyMoved()
			for _, warning := range p.status().Warnings {
				wantIn(t, warning, "end in errors on "+a[0])
			}
		})
	}
}

func startTomcat(t *testing.T) string {
	const home = "/usr/share/tomcat10"
	address, base := rig.FreeAddress(), t.TempDir()
	must(t, os.CopyFS(base, os.DirFS("apps/tomcat")))
	must(t, os.Symlink(home+"/etc/web.xml", filepath.Join(base, "conf", "web.xml")))
	cmd := exec.Command(need(t, home+"/bin/catalina.sh"), "run")
	cmd.Env = append(os.Environ(), "CATALINA_BASE="+base, "CATALINA_TMPDIR="+base, "JAVA_OPTS=-XX:TieredStopAtLevel=1 -Dport="+strings.Split(address, ":")[1])
	run(t, cmd, address)
	// The first request compiles the page.
	if _, err := rig.LogIn(rig.NewClient(), address); err != nil {
		t.Fatal(err)
	}
	return address
}

func TestRealTomcat(t *testing.T) {
	needApps(t)
	a := []string{startTomcat(t), startTomcat(t), startTomcat(t)}
	for _, heading := range []string{webAppWithLogins, "Tomcat without cookies"} {
		p := newProxy(t)
		p.Program = *builtCaddy
		visitors := p.start(recipe(t, webAppsPage, heading, "caddyfile", a[:2])).logIn(30)
		var links []string
		for range 30 {
			links = append(links, "/me"+p.get("/login"+p.get("/").Header.Get("Link-Suffix")).Header.Get("Link-Suffix"))
		}
		p.reload(recipe(t, webAppsPage, heading, "caddyfile", a))
		p.wantLoggedIn(append(visitors, p.logIn(30)...))
		for i := 0; i < len(links) && heading != webAppWithLogins; i++ {
			p.where(links[i])
		}
		if wantIn(t, links[0], ";jsessionid="); p.status().Warnings != nil {
			t.Errorf("warnings %q", p.status().Warnings)
		}
	}
}
