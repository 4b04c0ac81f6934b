package integration

import (
	"os"
	"os/exec"
	"regexp"
	"testing"
)

func TestComposeExampleIsValid(t *testing.T) {
	t.Parallel()
	cmd := exec.Command(need(t, "docker-compose"), "--file", "../compose/compose.yaml", "config")
	cmd.Env = append(os.Environ(), "RING_SECRET=s3cret")
	output, err := cmd.CombinedOutput()
	must(t, err)
	wantIn(t, string(output), "blue:", "green:", "replicas: 3", "target: /data", "RING_SECRET: s3cret")
}

func TestDockerfileBuildsTheCaddyOfGoMod(t *testing.T) {
	dockerfile, err := os.ReadFile("../Dockerfile")
	must(t, err)
	module, err := os.ReadFile("../go.mod")
	must(t, err)
	wantIn(t, string(module), "github.com/caddyserver/caddy/v2 v"+string(regexp.MustCompile(`CADDY_VERSION=(.*\n)`).FindSubmatch(dockerfile)[1]))
}
