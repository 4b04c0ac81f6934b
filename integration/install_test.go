package integration

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestComposeExampleIsValid(t *testing.T) {
	t.Parallel()
	cmd := exec.Command(need(t, "docker-compose"), "--file", "../compose/compose.yaml", "config")
	cmd.Env = append(os.Environ(), "RING_SECRET=s3cret")
	output, err := cmd.CombinedOutput()
	must(t, err)
	wantIn(t, string(output), "replicas: 3", "target: /data", "RING_SECRET: s3cret")
}

func TestDockerfileBuildsTheCaddyOfGoMod(t *testing.T) {
	dockerfile, err := os.ReadFile("../Dockerfile")
	must(t, err)
	module, err := os.ReadFile("../go.mod")
	must(t, err)
	wantIn(t, string(module), "github.com/caddyserver/caddy/v2 v"+string(regexp.MustCompile(`CADDY_VERSION=(.*\n)`).FindSubmatch(dockerfile)[1]))
}

// Docker's resolver gives a service's name an A record for each container, in a new order each time.
func TestComposeExampleKeepsUsersAsItsServiceIsScaled(t *testing.T) {
	t.Parallel()
	port, names := portOf(rig.FreeAddress()), startResolver(t)
	containers := podAddresses(5, port)
	for _, address := range containers {
		app := rig.NewSessionApp()
		app.Address = address
		if app.Start() != nil {
			t.Skip("this machine has only one loopback address")
		}
		t.Cleanup(app.Kill)
	}
	names.set("app", containers[:3]...)
	text, err := os.ReadFile("../compose/caddy/Caddyfile")
	must(t, err)
	site := strings.TrimSuffix(replaced(t, string(text), ":80 {", ""), "}\n")
	site = replaced(t, replaced(t, site, "app 8080", "app. "+port), "refresh 5s", "refresh 20ms\nresolvers "+names.address)
	p := startProxy(t, site)
	visitors := p.logIn(30)
	names.set("app", containers...)
	eventually(t, "a new container has a user", func() bool {
		visitors = append(visitors, p.logIn(1)...)
		return visitors[len(visitors)-1].Backend == containers[4]
	})
	p.wantLoggedIn(visitors)
}
