package rig

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"

	// The modules that tests and benchmarks use. All standard ones would double the build.
	_ "github.com/caddyserver/caddy/v2/modules/caddyevents/eventsconfig"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/encode/gzip"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/logging"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/map"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/requestbody"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/forwardauth"
	_ "github.com/caddyserver/caddy/v2/modules/logging"
	_ "github.com/caddyserver/caddy/v2/modules/metrics"

	_ "github.com/caddyconsistentring/caddy-consistent-ring"
)

const roleVariable = "CONSISTENT_RING_RIG"

// ActAsCaddy comes first in main. In a process that Command started, it runs Caddy and does not return.
func ActAsCaddy() {
	role := os.Getenv(roleVariable)
	if role == "" {
		return
	}
	if role == "server" {
		// The parent holds the other end, so no server outlives it.
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			os.Exit(1)
		}()
	}
	caddycmd.Main()
	os.Exit(0)
}

// Caddy is one Caddy with its own ports and folder.
type Caddy struct {
	*Process
	Dir, Site, Admin string
	// Program is the binary to run, by default this one, and Env adds to its environment.
	Program string
	Env     []string
}

// NewCaddy chooses the addresses of a Caddy that does not run yet.
func NewCaddy(dir string) *Caddy { return &Caddy{Dir: dir, Site: FreeAddress(), Admin: FreeAddress()} }

// Caddyfile completes global options and the body of a site.
func (c *Caddy) Caddyfile(global, site string) string {
	return fmt.Sprintf(`{
	admin %s
	persist_config off
	auto_https off
	default_bind 127.0.0.1
	grace_period 5s
	servers {
		protocols h1 h2c
	}
	%s
}
http://%s {
	%s
}
`, c.Admin, global, strings.TrimPrefix(c.Site, "127.0.0.1"), site)
}

// Command prepares a caddy command, whose default admin address is this Caddy's.
func (c *Caddy) Command(args ...string) *exec.Cmd {
	self, err := os.Executable()
	if err != nil {
		panic(err)
	}
	cmd := exec.Command(cmp.Or(c.Program, self), args...)
	cmd.Dir = c.Dir
	cmd.Env = append(os.Environ(), roleVariable+"=command", "CADDY_ADMIN="+c.Admin, "XDG_DATA_HOME="+c.Dir, "XDG_CONFIG_HOME="+c.Dir,
		// The race detector otherwise sleeps for a second at every exit.
		"GORACE=atexit_sleep_ms=0")
	cmd.Env = append(cmd.Env, c.Env...)
	return cmd
}

// Start runs Caddy with a Caddyfile.
func (c *Caddy) Start(caddyfile string) error {
	file := filepath.Join(c.Dir, "first.caddyfile")
	if err := os.WriteFile(file, []byte(caddyfile), 0o600); err != nil {
		return err
	}
	return c.StartFile(file)
}

// StartFile runs Caddy with a config file.
func (c *Caddy) StartFile(file string) (err error) {
	cmd := c.Command("run", "--config", file)
	cmd.Env = append(cmd.Env, roleVariable+"=server")
	if _, err := cmd.StdinPipe(); err != nil {
		return err
	}
	c.Process, err = start(cmd, c.Site, func(p *Process) bool { return strings.Contains(p.Output(), "serving initial configuration") })
	return err
}
