package integration

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// The pages that have recipes.
const (
	webAppsPage = "../docs/web-apps.md"
	apisPage    = "../docs/apis.md"
	fleetPage   = "../docs/fleet.md"
	redisPage   = "../docs/redis.md"
)

// The headings of the recipes that several tests run.
const (
	webAppWithLogins = "A web app with logins"
	ownCookie        = "The app's own cookie"
	socketIO         = "APIs with sessions"
)

// siteBody takes off the site block that a guide's first config has, since each test has a site of its own.
func siteBody(config string) string {
	for _, opening := range []string{"example.com {\n", ":80 {\n"} {
		if body, isSite := strings.CutPrefix(config, opening); isSite {
			return strings.TrimSuffix(body, "}\n")
		}
	}
	return config
}

const cachesGuide = "../docs/caches.md"

// recipe returns the first block in a language after a heading, or after the start of a line, with real upstreams.
func recipe(t *testing.T, page, heading, language string, upstreams []string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	must(t, err)
	if start := regexp.MustCompile(`(?m)^(#+ )?` + regexp.QuoteMeta(heading)).FindIndex(text); start != nil {
		for _, block := range codeBlock.FindAllStringSubmatch(string(text[start[0]:]), -1) {
			if block[1] == language {
				text := strings.ReplaceAll(siteBody(block[2]), "app1:8080 app2:8080 app3:8080", strings.Join(upstreams, " "))
				if len(upstreams) >= 3 {
					text = strings.ReplaceAll(text, "app3:8080", upstreams[2])
				}
				// A recipe with two pools has two upstreams in each.
				for i, name := range []string{"app1:8080", "app2:8080", "app1:9090", "app2:9090"}[:min(len(upstreams), 4)] {
					text = strings.ReplaceAll(text, name, upstreams[i])
				}
				return text
			}
		}
	}
	t.Fatalf("%s has no %s block after %q", page, language, heading)
	return ""
}

// shell returns a command that runs a recipe's commands in the Caddy's folder.
func (p *proxy) shell(commands string) *exec.Cmd {
	caddy, bin := p.Command(), p.t.TempDir()
	cmd := exec.CommandContext(p.t.Context(), "sh", "-ec", commands)
	cmd.Dir, cmd.Env = p.Dir, slices.Concat(caddy.Env, []string{"PATH=" + bin + ":" + os.Getenv("PATH")})
	cmd.Err = cmp.Or(cmd.Err, os.Symlink(caddy.Path, filepath.Join(bin, "caddy")))
	return cmd
}

// script runs such commands, and returns their output.
func (p *proxy) script(commands string) (output string, err error) {
	text, err := p.shell(commands).CombinedOutput()
	return string(text), err
}
